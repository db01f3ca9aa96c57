"""A run's checkpoints: which to resume from, and which to keep."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hydraspeed import disk, ownership
from hydraspeed.config.schema import Settings
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.shared_folder import require_shared
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import CheckpointError, ConfigError, DiskFullError
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.slurm.time_limit import TimeLimit
from hydraspeed.train.rebuilt import UnchangedWeights
from hydraspeed.train.saved import newest_whole, saved_steps
from hydraspeed.train.state import TrainerState
from hydraspeed.train.trainable_state import TrainableState
from hydraspeed.train.workload import Workload

# In fp32, with Adam's two moments.
_BYTES_OF_A_TRAINED_WEIGHT = 12


def _tag(step: int) -> str:
    return f"step-{step:08d}"


class Checkpoints:
    def __init__(self, settings: Settings, engine: Engine, rank: Rank, workload: Workload) -> None:
        self._checkpointer = Checkpointer(engine)
        self._run = Path(settings.output_dir)
        self._keep = settings.checkpoint.keep
        self._switches = TrainableState(engine.model)
        self._omits_all_frozen = workload.omits_frozen_weights
        frozen = {name: workload.as_built[name] for name in workload.rebuildable}
        self._unchanged = UnchangedWeights(engine, frozen, settings)
        self._engine = engine
        self._rank = rank
        self.time_limit = TimeLimit(settings.launch, self._run, rank, self._rough_bytes())
        # When the save began that is still to be settled.
        self._pending_since: float | None = None
        # The step whose checkpoint is kept as the best; and the one that follows it once its save is whole.
        self.best_step: int | None = None
        self._next_best_step: int | None = None

    def load_newest(self, before: Callable[[], None]) -> TrainerState | None:
        """Load the newest whole checkpoint, if there is one, and return the state that was saved with it."""
        self._rank.heartbeat.begin("loading a checkpoint")
        require_shared(self._run / "logs", self._rank.world)
        paths = self._rank.world.broadcast_object(list(saved_steps(self._run).values()))
        if not paths:
            return None
        before()
        try:
            return newest_whole(paths, self._load, self._rank.events.warn)
        except CheckpointError as error:
            raise ConfigError(
                f"{error} No older one is left. Move {paths[0].parent} away to start anew."
            ) from None

    def tidy(self) -> None:
        """Once it is certain that the run goes on."""
        if self._rank.world.rank == 0:
            # Those that were damaged must not outrank, or push out, the ones to come.
            for step, path in saved_steps(self._run).items():
                if step > self._engine.steps:
                    ownership.set_aside(path, "damaged-")
            ownership.clear_work_folders(self._run / "checkpoints", r"step-\d{8,}")
            self._prune()

    def save(self, state: TrainerState, is_best: bool) -> None:
        """In the background. Its failure does not fail the run: a full disk may yet clear."""
        self._rank.heartbeat.begin(f"saving after step {self._engine.steps}")
        self._settle()
        self._pending_since = time.monotonic()
        self._next_best_step = self._engine.steps if is_best else self.best_step
        state = replace(state, best_checkpoint=self._next_best_step, switches=self._switches.changes())
        state.rebuilt = dict(self._unchanged.left_out())
        skipped = self._omits_all_frozen or state.rebuilt
        folder = self._run / "checkpoints" / _tag(self._engine.steps)
        self._checkpointer.start_save(folder, {}, skip_frozen=skipped, trainer_state=vars(state))

    def save_last(self, state: TrainerState, is_best: bool) -> None:
        deadline = None
        while True:
            self.save(state, is_best)
            try:
                self._checkpointer.wait()
            except CheckpointError as error:
                deadline = deadline or time.monotonic() + disk.FULL_DISK_S
                no_room = isinstance(error, DiskFullError)
                if not self._rank.world.broadcast_object(no_room and time.monotonic() < deadline):
                    raise
                self._pending_since, self._next_best_step = None, self.best_step
                time.sleep(1)
            else:
                return self._settle()

    def keep_as_best(self, step: int | None) -> None:
        self.best_step = self._next_best_step = step

    def poll(self) -> None:
        if self._pending_since is not None and not self._checkpointer.is_saving:
            self._settle()

    def _rough_bytes(self) -> int:
        return sum(
            each.numel() * (_BYTES_OF_A_TRAINED_WEIGHT if each.requires_grad else each.element_size())
            for each in self._engine.model.parameters()
            if each.requires_grad or not self._omits_all_frozen
        )

    def _load(self, folder: Path) -> TrainerState:
        checkpoint = Checkpoint(folder, self._rank.world)
        state = TrainerState.of(checkpoint)
        # First, so that what was unfrozen has its shards when its state arrives.
        self._switches.apply(state.switches)
        self._checkpointer.load_weights(checkpoint)
        self._checkpointer.load_training_state(checkpoint)
        self.keep_as_best(state.best_checkpoint)
        return state

    def _settle(self) -> None:
        began, self._pending_since = self._pending_since, None
        try:
            self._checkpointer.wait()
        except CheckpointError as error:
            self._next_best_step = self.best_step
            self._rank.events.warn(f"{error} Training continues, and the earlier checkpoints are kept.")
        else:
            self.best_step = self._next_best_step
            self._prune()
            if began is not None:
                self.time_limit.record_save(time.monotonic() - began)

    def _prune(self) -> None:
        if self._keep is not None and self._rank.world.rank == 0:
            # One under another name is the user's copy.
            own = [(step, path) for step, path in saved_steps(self._run).items() if path.name == _tag(step)]
            for step, path in own[self._keep :]:
                if step != self.best_step:
                    ownership.remove_checkpoint(path)
