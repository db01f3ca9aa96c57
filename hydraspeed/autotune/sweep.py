"""A search and its folder, as the jobs that tune use it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.journal import Journal, result_of
from hydraspeed.autotune.results import TRIALS, table, trial_line, write_overlay
from hydraspeed.autotune.space import Space
from hydraspeed.config.command import Command
from hydraspeed.errors import TrainingError
from hydraspeed.files import read_json, write_json
from hydraspeed.launch.job import Ending
from hydraspeed.tracking.events import Events
from hydraspeed.train import folder as folders

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload


def conditions_of(space: Space) -> dict[str, Any]:
    """All that a trial's result depends on, apart from the hardware."""
    unrelated: Any = dict.fromkeys(
        ["launch", "trainer", "checkpoint", "wandb", "schedule", "output_dir"], True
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

    @property
    def summary(self) -> dict[str, Any]:
        return read_json(self.folder / folders.SUMMARY)

    @property
    def winner(self) -> Candidate | None:
        best = self.summary.get("best") or {}
        return next(
            (each for each in self.space.candidates if self.space.overrides(each) == best.get("overrides")),
            None,
        )

    def begin(self) -> str | None:
        # After a search that ended without a winner, the user has mended something, so all is tried anew.
        exhausted = self.summary.get("searched") and self.winner is None
        if exhausted or not folders.holds(self.folder, conditions_of(self.space)):
            (self.folder / TRIALS).unlink(missing_ok=True)
            Journal(self.folder).clear()
        warning = folders.begin(
            self.folder, "sweep", conditions_of(self.space), self.space.variants[0].settings
        )
        # So that a trial which an earlier command was stopped in takes no blame for what happens now.
        Journal(self.folder).note(began=True)
        return warning

    def run(self, rank: "Rank", workload: "Workload") -> Candidate:
        from hydraspeed.autotune.tuner import Tuner

        tuner = Tuner(self.space, self.folder, self.log_folder or self.folder, rank, workload)
        if not tuner.resumed:
            rows = [["Sweep", f"{len(self.space.candidates)} candidates on {self.space.ranks} ranks"]]
            rank.events.emit(
                "facts", rows=[*rows, ["Memory", f"up to {tuner.limit_mb:,.0f} MB for each rank"]]
            )
        winner = tuner.run()
        verdicts = {each: tuner.evidence.verdict(each) for each in self.space.candidates}
        lines = {each: trial_line(self.space, each, result) for each, result in verdicts.items() if result}
        best = lines[winner] if winner else None
        rank.events.emit("table", **table(list(lines.values()), best))
        if rank.team.rank == 0:
            if winner:
                write_overlay(self.folder, self.space, winner)
            self.write_summary(
                "done" if winner else "failed", winner, best, searched=True, memory_limit_mb=tuner.limit_mb
            )
        rank.team.barrier()
        if winner is None:
            raise TrainingError(_why_nothing_won(list(lines.values())))
        return winner

    def recover(self, ending: Ending, events: Events) -> bool:
        """Blame the trial that the ranks were in, and go on. A failure outside any trial ends the sweep."""
        journal = Journal(self.folder)
        key = journal.unfinished()
        if key is None or ending.kind == "refused":
            return False
        if ending.kind == "hung":
            ending = replace(
                ending,
                message=f"It took more than autotune.trial_timeout_s={self.space.rules.trial_timeout_s:g}",
            )
        result = result_of(ending, self.log_folder or self.folder)
        journal.record(key, result)
        events.note(f"The trial of mbs {key[1]} ended its ranks, so new ones are starting. {result.reason}")
        return True

    def progress(self) -> int:
        return sum(map(len, Journal(self.folder).results().values()))

    def write_summary(
        self, status: str, winner: Candidate | None = None, best: dict[str, Any] | None = None, **more: Any
    ) -> None:
        command = str(self.training_command.plus(*self.space.overrides(winner))) if winner else None
        summary = {"format": folders.FORMAT, "status": status, "best": best, "command": command}
        write_json(self.folder / folders.SUMMARY, summary | {"world_size": self.space.ranks} | more)


def _why_nothing_won(lines: list[dict[str, Any]]) -> str:
    first = next(line for line in lines if line["status"] != "skipped")
    smaller = "a lower autotune.min_mbs or autotune.max_mbs, " if first["mbs"] > 1 else ""
    advice = {
        "oom": f"Try {smaller}backward=recompute, a higher zero.stage, more ranks, or a higher autotune.memory_limit_mb.",
        "timeout": "If a step really takes that long, raise autotune.trial_timeout_s.",
        "inaccurate": "Try a wider comm type, or raise autotune.max_gradient_error.",
    }.get(first["status"], "")
    log = f" The log is {first['log']}." if "log" in first else ""
    return f"No candidate worked. The first, mbs {first['mbs']}, ended as {first['status']}: {first['reason']}.{log} {advice}".strip()
