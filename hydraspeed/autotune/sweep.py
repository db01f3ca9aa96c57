"""A search and its folder, as the jobs that tune use it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydraspeed import ownership
from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.journal import Journal, result_of
from hydraspeed.autotune.results import table, trial_line, write_overlay
from hydraspeed.autotune.space import Space
from hydraspeed.autotune.wandb_log import log_sweep
from hydraspeed.config.command import Command
from hydraspeed.errors import TrainingError
from hydraspeed.files import json_file
from hydraspeed.launch.outcome import Outcome
from hydraspeed.migrations import read_stored
from hydraspeed.stored import FORMAT, JOURNAL, OVERLAY, SUMMARY, TRIALS
from hydraspeed.tracking.events import Events
from hydraspeed.tracking.wandb_run import FINISH_TIMEOUT_S, wandb_mode
from hydraspeed.train import folder as folders

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload


def conditions_of(space: Space) -> dict[str, Any]:
    """All that a trial's result depends on, apart from the hardware."""
    unrelated: Any = dict.fromkeys(
        ["launch", "trainer", "checkpoint", "wandb", "schedule", "init", "search", "output_dir"], True
    )
    unrelated["autotune"] = {"then_train", "trial_timeout_s"}
    swept = [" ".join(variant.overrides) for variant in space.variants]
    return space.variants[0].settings.model_dump(exclude=unrelated) | {"ranks": space.ranks, "swept": swept}


@dataclass
class Sweep:
    """The search itself, in a folder of its own."""

    space: Space
    folder: Path
    # The user's command, less what made it a sweep.
    training_command: Command
    # Where the ranks write their logs, if not here.
    log_folder: Path | None = None
    # The recipe that was tuned, whose place the winner's overlay takes.
    experiment: str | None = None

    @property
    def summary(self) -> dict[str, Any]:
        return read_stored(self.folder / SUMMARY)

    @property
    def winner(self) -> Candidate | None:
        best = self.summary.get("best") or {}
        return next(
            (each for each in self.space.candidates if self.space.overrides(each) == best.get("overrides")),
            None,
        )

    def command_for(self, winner: Candidate) -> Command:
        return self.training_command.plus(*self.space.overrides(winner))

    def begin(self) -> str | None:
        # After a search that ended without a winner, the user has mended something, so all is tried anew.
        exhausted = "configured" in self.summary and self.winner is None
        if exhausted or not folders.holds(self.folder, conditions_of(self.space)):
            ownership.remove(self.folder, TRIALS)
            ownership.remove(self.folder, JOURNAL)
        warning = folders.begin(
            self.folder, "sweep", conditions_of(self.space), self.space.variants[0].settings
        )
        # So that a trial which an earlier command was stopped in takes no blame for what happens now.
        Journal(self.folder).note(began=True, format=FORMAT)
        return warning

    def run(self, rank: "Rank", workload: "Workload", log_to_wandb: bool = False) -> Candidate:
        from hydraspeed.autotune.tuner import Tuner

        first, settings = rank.world.rank == 0, self.space.variants[0].settings
        if first and wandb_mode(settings.wandb) != "disabled":
            import wandb  # noqa: F401  # A real run's rank 0 holds this too, so the trials' peaks must.
        tuner = Tuner(self.space, self.folder, self.log_folder or self.folder, rank, workload)
        if not tuner.resumed:
            rows = [["Sweep", f"{len(self.space.candidates)} candidates on {self.space.ranks} ranks"]]
            rank.events.emit(
                "facts", rows=[*rows, ["Memory", f"up to {tuner.limit_mb:,.0f} MB for each rank"]]
            )
        winner = tuner.run()
        verdicts = {each: tuner.evidence.verdict(each) for each in self.space.candidates}
        lines = {each: trial_line(self.space, each, result) for each, result in verdicts.items() if result}
        rank.events.emit("table", **table(list(lines.values()), lines[winner] if winner else None))
        if first:
            self._write_results(lines, winner, tuner.limit_mb)
        if first and log_to_wandb:
            rank.heartbeat.excuse(FINISH_TIMEOUT_S)
            with folders.wandb_run_of(
                self.folder, settings, rank.events, folders.read_record(self.folder)["id"]
            ) as run:
                run.do(
                    partial(
                        log_sweep,
                        lines=list(lines.values()),
                        summary=self.summary,
                        overlay=self.folder / OVERLAY,
                    )
                )
        rank.heartbeat.begin("ending the search")
        rank.world.barrier()
        if winner is None:
            raise TrainingError(_why_nothing_won(list(lines.values())))
        return winner

    def recover(self, outcome: Outcome, events: Events) -> bool:
        """Blame the trial that the ranks were in, and go on. A failure outside any trial ends the sweep."""
        journal = Journal(self.folder)
        key = journal.unfinished()
        if key is None or outcome.kind == "refused":
            return False
        if outcome.kind == "hung":
            outcome = replace(
                outcome,
                message=f"It took more than autotune.trial_timeout_s={self.space.rules.trial_timeout_s:g}. {outcome}",
            )
        result = result_of(outcome, self.log_folder or self.folder)
        journal.record(key, result)
        events.note(f"The trial of mbs {key[1]} ended its ranks, so new ones are starting. {result.reason}")
        return True

    def progress(self) -> int:
        return sum(map(len, Journal(self.folder).results().values()))

    def record_outcome(self, outcome: Outcome) -> None:
        summary = {"format": FORMAT, "best": None, "command": None} | self.summary
        ownership.write(
            self.folder, SUMMARY, json_file(summary | {"status": outcome.status, "error": outcome.error})
        )

    def _write_results(
        self, lines: dict[Candidate, dict[str, Any]], winner: Candidate | None, limit_mb: float
    ) -> None:
        if winner:
            write_overlay(self.folder, self.space, winner, self.experiment)
        summary = {
            "format": FORMAT,
            "status": "done" if winner else "failed",
            "best": lines[winner] if winner else None,
            "command": str(self.command_for(winner).for_others()) if winner else None,
            "configured": lines[self.space.configured] if self.space.configured else None,
            "world_size": self.space.ranks,
            "memory_limit_mb": limit_mb,
        }
        ownership.write(self.folder, SUMMARY, json_file(summary))


def _why_nothing_won(lines: list[dict[str, Any]]) -> str:
    first = next(line for line in lines if line["status"] != "skipped")
    smaller = "a lower autotune.min_mbs or autotune.max_mbs, " if first["mbs"] > 1 else ""
    advice = {
        "oom": f"Try {smaller}backward=recompute, a higher zero.stage, more ranks, "
        "or a higher autotune.memory_limit_mb.",
        "timeout": "If a step really takes that long, raise autotune.trial_timeout_s.",
        "inaccurate": "Try a wider comm type, or raise autotune.max_gradient_error.",
    }.get(first["status"], "")
    log = f" The log is {first['log']}." if "log" in first else ""
    cause = f"The first, mbs {first['mbs']}, ended as {first['status']}: {first['reason']}."
    return f"No candidate worked. {cause}{log} {advice}".strip()
