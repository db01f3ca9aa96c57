"""Training as a job for a launcher: its folder, and what to do when its ranks fail."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.command import Command
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.launch.outcome import Outcome
from hydraspeed.migrations import read_stored
from hydraspeed.search.halving import Rung
from hydraspeed.stored import SUMMARY
from hydraspeed.tracking.events import Events
from hydraspeed.train import folder as folders
from hydraspeed.train.defaults import KEPT, stored, with_stored_settings
from hydraspeed.train.finished import require_its_result
from hydraspeed.train.monitor import logged_rung
from hydraspeed.train.saved import saved_steps
from hydraspeed.train.start import check_start
from hydraspeed.train.summary import is_finished, outline, write_summary

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload


@dataclass
class TrainingJob:
    settings: Settings
    ranks: int
    command: Command
    # The sweep whose winner this trains. The user is listening there, and its W&B group is this run's.
    sweep_folder: Path | None = None
    restarts: int = 0
    # Its name and group in W&B, as a job of a multirun.
    labels: dict[str, str] | None = None
    # As a search's trial, it stops there, which the launcher takes for done.
    rung: Rung | None = None

    @property
    def folder(self) -> Path:
        return Path(self.settings.output_dir)

    @property
    def plan(self) -> BatchPlan:
        return self.settings.batch.plan(self.ranks)

    @property
    def _events(self) -> Events:
        return Events(self.sweep_folder or self.folder)

    def check(self) -> bool:
        # The ranks may have settled those that were left out.
        identity = folders.experiment_of(self.settings, self.ranks)
        folders.check(self.folder, "run", identity, unless=self.settings.left_out)
        check_start(self.settings.init, self.folder)
        summary = read_stored(self.folder / SUMMARY)
        return (
            not is_finished(summary, with_stored_settings(self.settings).trainer)
            and not self._is_at_its_rung()
        )

    def _is_at_its_rung(self) -> bool:
        return self.rung is not None and logged_rung(self.folder) >= self.rung.number

    def confirm_finished(self) -> None:
        # A trial that has lost may have had its checkpoints deleted.
        if self.rung is None or (saved_steps(self.folder) and (self.folder / SUMMARY).exists()):
            require_its_result(self.settings)

    def prepare(self) -> None:
        settings = with_stored_settings(self.settings)
        identity = folders.experiment_of(settings, self.ranks)
        overridden = KEPT.keys() - settings.left_out.keys()
        changed_code = folders.begin(self.folder, "run", identity, settings, self.labels, overridden)
        for warning in filter(None, (changed_code, self.plan.warning)):
            self._events.warn(warning)

    def run(self, rank: "Rank", workload: "Workload | None" = None) -> int:
        from hydraspeed.train.loop import Training
        from hydraspeed.train.preflight import NeedsItsGroups
        from hydraspeed.train.workload import Workload

        if workload is None or not workload.can_train(self.settings):
            workload = Workload(self.settings, rank)
        group = folders.read_record(self.sweep_folder)["id"] if self.sweep_folder else None
        try:
            return Training(self.settings, workload, rank, self.rung).run(group, self.command.keys)
        except NeedsItsGroups as needed:
            [size] = needed.args
        rank.events.note(
            f"This run has depended on its micro-batch size, and resumes with batch.group_size={size}."
        )
        settings = stored(self.settings.with_keys("batch", group_size=size), rank)
        return Training(settings, workload, rank, self.rung).run(group, self.command.keys)

    def recover(self, outcome: Outcome) -> bool:
        allowed = self.settings.launch.max_restarts
        if not outcome.is_transient or self.restarts >= allowed:
            return False
        self.restarts += 1
        self._events.warn(f"{outcome}. Restarting from the last checkpoint ({self.restarts} of {allowed}).")
        return True

    def progress(self) -> int:
        return next(iter(saved_steps(self.folder)), 0)

    def conclude(self, outcome: Outcome) -> None:
        if folders.undo_begin(self.folder, outcome):
            return
        summary = read_stored(self.folder / SUMMARY)
        if ("done" if summary.get("ended_by") == "search" else summary.get("status")) != outcome.status:
            with suppress(OSError, ConfigError):  # A full disk may be what ended the run.
                warnings = self._events.warnings() or None
                write_summary(
                    with_stored_settings(self.settings),
                    self.plan,
                    outcome.status,
                    error=outcome.error,
                    warnings=warnings,
                )
        folders.finish(self.folder, self._events)

    def final_message(self, outcome: Outcome) -> str:
        summary = read_stored(self.folder / SUMMARY)
        if outcome.kind == "done" and summary.get("status") != "done":
            return f"Paused after step {self.progress()}."
        if outcome.kind == "done":
            return f"{outline(summary)}\nResults are in {self.folder} (open report.html there)"
        saved = self.progress()
        resume = f"To resume after step {saved}" if saved else "No step has been saved. To start again"
        words = f"{resume}:\n  {self.command.into(self.folder)}"
        smaller = self.plan.with_smaller_mbs()
        if smaller and (outcome.kind == "oom" or outcome.signal == signal.SIGKILL):
            command = self.command.without("batch.size", "batch.mbs", "batch.gas", "autotune").plus(
                *smaller.overrides, *self.settings.batch.undo_gas
            )
            command = command.into(self.folder)
            lead = "with a smaller micro-batch and the same global batch"
            if outcome.kind == "oom":
                return f"{resume}, {lead}:\n  {command}"
            return f"{words}\nOr, if memory ran out, {lead}:\n  {command}"
        if outcome.kind == "oom":
            advice = "Try gradient checkpointing (backward=recompute) or a higher zero.stage."
            return f"The micro-batch is one sample already. {advice}\n{words}"
        return words
