"""Saves an engine's state, and puts it back. Every rank makes each call, between two steps."""

import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

from hydraspeed.engine.checkpoint.optimizer_state import restore_optimizer
from hydraspeed.engine.checkpoint.randomness import restore_randomness
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.checkpoint.saver import Saver
from hydraspeed.engine.checkpoint.state import (
    Skipped,
    WeightSource,
    capture,
    restore_average,
    restore_weights,
)
from hydraspeed.engine.checkpoint.values import load_values
from hydraspeed.engine.engine import Engine


class Checkpointer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._saver = Saver(engine.exchange)

    @property
    def is_saving(self) -> bool:
        return self._saver.busy

    def start_save(
        self,
        folder: Path,
        client_state: dict[str, Any],
        scheduler_state: dict[str, Any] | None = None,
        mark_latest: bool = True,
        skip_frozen: Skipped = False,
        trainer_state: dict[str, Any] | None = None,
    ) -> None:
        """Returns once the state is copied. A thread writes it."""
        self.wait()
        engine = self._engine
        engine.rebuild()
        progress = {
            "steps": engine.steps,
            "skipped_steps": engine.skipped_steps,
            "skips_in_a_row": engine.skips_in_a_row,
            "loss_scale": engine.loss_scale.state_dict(),
            "spikes": engine.spikes.state_dict(),
            "scheduler": scheduler_state,
            "trainer": trainer_state,
        }
        self._saver.start(capture(engine, progress, client_state, skip_frozen), folder, mark_latest)

    def wait(self) -> None:
        """Until the save is on disk. Raises its error if it failed."""
        self._saver.wait()

    def rehearse_save(self, skip_frozen: Skipped) -> None:
        """Take the memory that a save takes, and write nothing."""
        self._saver.copy(capture(self._engine, {}, {}, skip_frozen))

    def load_weights(
        self, checkpoint: WeightSource, strict: bool = True, skipped: Container[str] = ()
    ) -> None:
        self._engine.rebuild()
        self._engine.reset_gradients()
        restore_weights(self._engine, checkpoint, strict, skipped)

    def load_training_state(self, checkpoint: Checkpoint, with_optimizer: bool = True) -> None:
        engine, progress = self._engine, checkpoint.values["progress"]
        if with_optimizer:
            restore_optimizer(engine, checkpoint)
        restore_average(engine, checkpoint)
        restore_randomness(engine, checkpoint)
        engine.steps, engine.skipped_steps = progress["steps"], progress["skipped_steps"]
        engine.skips_in_a_row = progress["skips_in_a_row"]
        engine.spikes.load_state_dict(progress["spikes"])
        engine.loss_scale.load_state_dict(progress["loss_scale"])

    def client_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Rank 0's, with whatever this rank saved otherwise."""
        world, by_rank = self._engine.world, checkpoint.values.get("client_by_rank")
        if by_rank is not None and len(by_rank) != world.size:
            warnings.warn(
                f"The client_state in {checkpoint.folder} differs between the {len(by_rank)} ranks that saved it. "
                f"With {world.size} ranks, each gets rank 0's.",
                stacklevel=3,
            )
            by_rank = None
        return dict(
            checkpoint.values["client"]
            | (load_values(by_rank[world.rank].numpy().tobytes()) if by_rank else {})
        )
