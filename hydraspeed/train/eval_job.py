"""`eval` as a job for a launcher: one checkpoint of a run, on one split."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydraspeed import ownership
from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.files import json_file, read_json, write_json
from hydraspeed.launch.outcome import Outcome
from hydraspeed.migrations import read_stored
from hydraspeed.stored import FORMAT, eval_logs, predictions_file, scores_file
from hydraspeed.tracking.events import Events
from hydraspeed.train.saved import open_newest
from hydraspeed.train.split_rules import enforce
from hydraspeed.train.state import TrainerState

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload


@dataclass
class EvalJob:
    settings: Settings
    plan: BatchPlan
    split: str
    # The first that is whole is scored.
    checkpoints: list[Path]
    has_other_val_path: bool = False
    restarts: int = 0
    # Tells this command's result from an earlier one's.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def folder(self) -> Path:
        """Its own lock and logs, so that a run can be scored while it trains."""
        return self._run / eval_logs(self.split)

    @property
    def _run(self) -> Path:
        return Path(self.settings.output_dir)

    def check(self) -> bool:
        if read_json(self.folder / "done.json").get("token") == self.token:
            return False
        ownership.require_ours(self._run, scores_file(self.split), predictions_file(self.split))
        return True

    def confirm_finished(self) -> None:
        pass

    def prepare(self) -> None:
        pass

    def run(self, rank: "Rank") -> int:
        from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
        from hydraspeed.engine.checkpoint.state import restore_average
        from hydraspeed.tasks.run import Run
        from hydraspeed.train.evaluate import Evaluation
        from hydraspeed.train.predictions import as_lines, predictions
        from hydraspeed.train.preparation import Preparation
        from hydraspeed.train.run_sync import restore_state
        from hydraspeed.train.split_check import SplitCheck
        from hydraspeed.train.workload import Workload

        settings, world, beat = self.settings, rank.world, rank.heartbeat.beat
        workload = Workload(settings, rank, self.split)
        if not workload.scored:
            raise ConfigError(
                f"--split {self.split}: the task's build_dataset('{self.split}') gives no samples."
            )
        rank.heartbeat.begin("loading a checkpoint")
        checkpoint = open_newest(self.checkpoints, rank.events.warn, world)
        step, state = checkpoint.values["progress"]["steps"], TrainerState.of(checkpoint)
        self._require_its_data(workload, state)
        if self.has_other_val_path and (copies := workload.notices.counts.get("validation_copies_left_out")):
            rank.events.warn(
                f"task.val_path: {copies:,} samples of task.path are in it, and may have been trained on."
            )
        engine = workload.build_engine(settings)
        workload.require_same_base(state)
        prepare = Preparation(workload, engine)
        prepare.begin_again(settings)
        prepare.resume(state)
        Checkpointer(engine).load_weights(checkpoint)
        restore_average(engine, checkpoint)
        workload.task.run = Run(step, *state.steps_and_epoch, settings.seed)
        restore_state(workload.task.run, state.run_state, world)
        predicts = workload.task.has("predict")
        rank.events.note(
            f"Scoring step {step} on '{self.split}', on {world.size} rank{'s' * (world.size > 1)}."
        )
        rank.heartbeat.begin(f"scoring '{self.split}'")
        with engine.averaged():
            evaluation = Evaluation(workload, engine, settings, self.plan, prepare, beat)
            limit = settings.trainer.eval_samples
            if not workload.task.has("rollout"):  # Its run has checked it, on what its first step made.
                findings = SplitCheck(workload, engine, self.plan, beat).of_validation(with_losses=True)
                enforce(findings, self.plan, workload, rank.events.warn)
            sets = {} if predicts and evaluation.is_unlabelled(limit) else evaluation.totals(limit)
            if not (scores := evaluation.agreed_scores(sets)):
                rank.events.warn(
                    f"counts() is 0 for every loss of '{self.split}', so there are only predictions."
                )
            lines: Iterable[bytes] | None = None
            if sets and workload.task.scores_predictions:  # Those that were scored.
                lines = [as_lines(each.predictions) for each in sets.values()]
            elif predicts:
                lines = predictions(workload, engine, settings, self.plan, prepare, beat)
            if world.rank == 0:
                self._write({"format": FORMAT, "step": step, **scores}, lines)
            else:
                list(lines or ())
        world.barrier()
        return 0

    def _require_its_data(self, workload: "Workload", state: TrainerState) -> None:
        # With a task.val_path, a task may train on what it had held out.
        if not self.has_other_val_path and (
            change := next(iter(workload.changes_in_data(state).values()), None)
        ):
            raise ConfigError(
                f"task: {change}. A vocabulary, a scaling or the held-out part may depend on it, so scores could be "
                "wrong. Restore the data."
            )
        if twin := workload.world.broadcast_object(workload.duplicate_of_split()):
            raise ConfigError(
                f"--split {self.split}: build_dataset('{self.split}') gives the same samples as "
                f"build_dataset('{twin}'). To score those, use --split {twin}."
            )

    def _write(self, scores: dict[str, Any], lines: Iterable[bytes] | None) -> None:
        """An earlier result stays until this one is whole, and then none of it does."""
        new = self.folder / "predictions.partial"
        try:
            if lines is not None:
                with new.open("wb") as file:
                    file.writelines(lines)
            ownership.remove(self._run, scores_file(self.split))
            ownership.replace_predictions(self._run, self.split, None if lines is None else new)
            ownership.write(self._run, scores_file(self.split), json_file(scores))
            write_json(self.folder / "done.json", {"token": self.token})
        except OSError as error:
            if error.filename is not None and not Path(error.filename).is_relative_to(self._run):
                raise
            raise TrainingError(f"Cannot write the results to {self._run}: {error.strerror}.") from error
        finally:
            new.unlink(missing_ok=True)

    def recover(self, outcome: Outcome) -> bool:
        allowed = self.settings.launch.max_restarts
        if not outcome.is_transient or self.restarts >= allowed:
            return False
        self.restarts += 1
        Events(self.folder).warn(f"{outcome}. Starting again ({self.restarts} of {allowed}).")
        return True

    def progress(self) -> int:
        return 0

    def conclude(self, outcome: Outcome) -> None:
        from hydraspeed.train.folder import finish

        if outcome.kind == "done":
            finish(self._run, Events(self.folder))

    def final_message(self, outcome: Outcome) -> str:
        if outcome.kind != "done":
            advice = f" Try a batch.mbs below {self.plan.mbs}." if outcome.kind == "oom" else ""
            return f"No result was written.{advice}"
        path, predicted = self._run / scores_file(self.split), self._run / predictions_file(self.split)
        scores = {name: value for name, value in read_stored(path).items() if "/" in name}
        width = max(map(len, scores), default=0)
        lines = [
            f"{name:<{width}}  {'not finite' if value is None else f'{value:.6g}'}"
            for name, value in scores.items()
        ]
        return "\n".join([*lines, f"Wrote {path}", *([f"Wrote {predicted}"] if predicted.exists() else [])])
