"""The two jobs that tune: a sweep, which may go on to train, and a run with `batch.mbs=auto`."""

import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed import ownership
from hydraspeed.autotune.results import describe
from hydraspeed.autotune.space import Space, Variant
from hydraspeed.autotune.sweep import Sweep, conditions_of
from hydraspeed.config.command import Command
from hydraspeed.errors import ConfigError
from hydraspeed.files import json_file
from hydraspeed.launch.outcome import Outcome
from hydraspeed.migrations import read_stored
from hydraspeed.stored import CHOICE, FORMAT
from hydraspeed.tracking.events import Events
from hydraspeed.tracking.terminal import rate
from hydraspeed.train import folder as folders
from hydraspeed.train.defaults import with_stored_settings
from hydraspeed.train.header import half_weights_hint
from hydraspeed.train.job import TrainingJob
from hydraspeed.train.split_rules import tuning_refusal
from hydraspeed.train.start import check_start

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload

_PRECISION = ("precision", "half_weights")


def _require_a_free_size(workload: "Workload") -> None:
    """As far as shows without a pass. The first trial looks further."""
    from hydraspeed.train.workload import coupling

    if reason := coupling(workload.task, workload.model):
        raise tuning_refusal(reason)


@dataclass
class SweepJob:
    sweep: Sweep
    command: Command
    _training: TrainingJob | None = None

    @property
    def folder(self) -> Path:
        return self.sweep.folder

    @property
    def training(self) -> TrainingJob | None:
        """The run that follows, once there is a winner. Its ranks are the sweep's, and so are its logs."""
        space = self.sweep.space
        if self._training is None and space.rules.then_train and (winner := self.sweep.winner):
            settings = space.settings(winner).model_copy(update={"output_dir": str(self.folder / "train")})
            command = self.sweep.command_for(winner)
            self._training = TrainingJob(
                with_stored_settings(settings), space.ranks, command, sweep_folder=self.folder
            )
        return self._training

    def check(self) -> bool:
        folders.check(self.folder, "sweep", conditions_of(self.sweep.space))
        if self.sweep.space.rules.then_train and self.training is None:
            folders.check_unused(self.folder / "train")
        check_start(self.sweep.space.variants[0].settings.init, self.folder / "train")
        # Asking for the candidates refuses a range that has none.
        searching = bool(self.sweep.space.candidates) and self.sweep.winner is None
        return searching or (self.training is not None and self.training.check())

    def confirm_finished(self) -> None:
        if self.training:
            self.training.confirm_finished()

    def prepare(self) -> None:
        if self.sweep.winner is None and (warning := self.sweep.begin()):
            Events(self.folder).warn(warning)

    def run(self, rank: "Rank") -> int:
        from hydraspeed.train.workload import Workload

        workload = None
        if rank.world.broadcast_object(self.sweep.winner) is None:
            workload = Workload(self.sweep.space.variants[0].settings, rank)
            if not all(each.settings.batch.group_size for each in self.sweep.space.variants):
                _require_a_free_size(workload)
            self.sweep.run(rank, workload, log_to_wandb=True)
        training = rank.world.broadcast_object(self.training if rank.world.rank == 0 else None)
        if training is None:
            return 0
        if rank.world.rank == 0:
            rank.events.note(self._verdict())
            training.prepare()
        rank.world.barrier()
        return training.run(rank, workload)

    def recover(self, outcome: Outcome) -> bool:
        return (
            self.training.recover(outcome)
            if self.training
            else self.sweep.recover(outcome, Events(self.folder))
        )

    def progress(self) -> int:
        return self.sweep.progress() + (self.training.progress() if self.training else 0)

    def conclude(self, outcome: Outcome) -> None:
        if folders.undo_begin(self.folder, outcome):
            return
        if self.training and folders.read_record(self.training.folder):
            self.training.conclude(outcome)
        elif self.sweep.winner is None:
            with suppress(OSError, ConfigError):
                self.sweep.record_outcome(outcome)
        folders.finish(self.folder, Events(self.folder))

    def final_message(self, outcome: Outcome) -> str:
        if self.training and (outcome.kind in ("done", "oom")):
            return self.training.final_message(outcome)
        if outcome.kind != "done":
            return f"To resume:\n  {self.command.into(self.folder)}"
        assert self.sweep.winner is not None
        command, where = (
            self.sweep.command_for(self.sweep.winner),
            f"Results are in {self.folder} (open report.html there)",
        )
        return f"{self._verdict()}\nTo train with it:\n  {command}\n{where}"

    def _verdict(self) -> str:
        winner, best = self.sweep.winner, self.sweep.summary["best"]
        assert winner is not None
        space = self.sweep.space
        verdict = f"Fastest: {describe(space, winner)}, at {rate(best['samples_per_s'])} samples/s."
        if space.settings(winner).batch.group_size:
            verdict += "\nbatch.group_size is the micro-batch size, so no other was tried. Another changes the result."
        # A sweep that has tried sharding and lost to its traffic is where it may pay most.
        hints = (half_weights_hint(variant.settings, space.ranks) for variant in space.variants)
        hint = not any(variant.settings.half_weights for variant in space.variants) and next(
            filter(None, hints), None
        )
        return f"{verdict}\nNot tried: with sharding, {hint}." if hint else verdict


@dataclass
class AutoBatchJob:
    """Takes the size from the cache or a search, trains, and lowers the size if memory runs out after all."""

    untuned: TrainingJob

    @property
    def folder(self) -> Path:
        return self.untuned.folder

    @property
    def _sweep(self) -> Sweep:
        settings = self.untuned.settings.with_keys("autotune", search="fast")
        space = Space((Variant((), settings),), self.untuned.ranks)
        return Sweep(
            space, self.folder / "tuning", self.untuned.command.without("autotune", "output_dir"), self.folder
        )

    def _chosen_mbs(self) -> int | None:
        """A run keeps its size when it resumes, so that it stays bit for bit the same run."""
        choice = read_stored(self.folder / CHOICE)
        if not choice:
            return None
        # A resume has the outcome in its place.
        unless = _PRECISION if choice["conditions"].get("precision") == "auto" else ()
        if folders.differences(choice["conditions"], conditions_of(self._sweep.space), unless):
            return None
        return int(choice["mbs"])

    def _choose(self, mbs: int, cache_key: str | None) -> None:
        conditions = folders.as_stored(conditions_of(self._sweep.space))
        choice = {"format": FORMAT, "mbs": mbs, "cache_key": cache_key, "conditions": conditions}
        ownership.write(self.folder, CHOICE, json_file(choice))

    def _training(self, mbs: int | None) -> TrainingJob:
        job = self.untuned
        return job if mbs is None else replace(job, settings=job.settings.with_batch(job.plan.size, mbs))

    def check(self) -> bool:
        folders.require_ours(self._sweep.folder, "sweep")
        ownership.require_ours(self.folder, CHOICE)
        return bool(self._sweep.space.candidates) and self.untuned.check()

    def confirm_finished(self) -> None:
        self.untuned.confirm_finished()

    def prepare(self) -> None:
        self.untuned.prepare()

    def run(self, rank: "Rank") -> int:
        from hydraspeed.autotune import cache
        from hydraspeed.train.workload import Workload

        world, sweep = rank.world, self._sweep
        workload = Workload(self.untuned.settings, rank)
        if self.untuned.settings.batch.group_size:
            return self._training(self.untuned.plan.mbs).run(rank, workload)
        _require_a_free_size(workload)
        mbs = world.broadcast_object(self._chosen_mbs())
        if mbs is None:
            outcome = self.untuned.settings.on_devices(world.have_bf16()).model_dump(include=set(_PRECISION))
            key = cache.key_for(conditions_of(sweep.space) | outcome, workload)
            mbs = world.broadcast_object(cache.read(key) if world.rank == 0 else None)
            if mbs is None:
                if world.rank == 0:
                    sweep.begin()
                mbs = sweep.run(rank, workload).mbs
                rank.events.note(f"batch.mbs=auto: {mbs} is the fastest size.")
            else:
                rank.events.note(f"batch.mbs=auto: {mbs}, from the cache in {cache.folder()}")
            if world.rank == 0:
                cache.write(key, mbs)
                self._choose(mbs, key)
        return self._training(mbs).run(rank, workload)

    def recover(self, outcome: Outcome) -> bool:
        from hydraspeed.autotune import cache

        mbs, events = self._chosen_mbs(), Events(self.folder)
        if mbs is None:
            return self._sweep.recover(outcome, events)
        smaller = self._training(mbs).plan.with_smaller_mbs()
        # One SIGKILL may have any cause. Another, at the same size, looks like a memory limit.
        out_of_memory = outcome.kind == "oom" or (
            outcome.signal == signal.SIGKILL and self.untuned.restarts % 2 == 1
        )
        if not out_of_memory or smaller is None or smaller.mbs < self.untuned.settings.autotune.min_mbs:
            return self.untuned.recover(outcome)
        key = read_stored(self.folder / CHOICE)["cache_key"]
        self._choose(smaller.mbs, key)
        cache.write(key, smaller.mbs)
        self.untuned.restarts -= outcome.kind != "oom"
        events.warn(
            f"{str(outcome).splitlines()[0]}\nResuming with batch.mbs={smaller.mbs} and the same global batch."
        )
        return True

    def progress(self) -> int:
        return self._sweep.progress() + self.untuned.progress()

    def conclude(self, outcome: Outcome) -> None:
        self._training(self._chosen_mbs()).conclude(outcome)

    def final_message(self, outcome: Outcome) -> str:
        return self._training(self._chosen_mbs()).final_message(outcome)
