"""Adds up a task's tallies over a step, for a loss that needs them in each pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hydraspeed.data.batches import MicroBatch
from hydraspeed.data.order import derive_seed
from hydraspeed.data.randomness import seed_everything
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.tasks.pooling import PoolingTask
from hydraspeed.tasks.protocol import bare


class StepPool:
    """A rank's later passes run ahead, without a graph. Its first adds its own tally, and sums over the ranks."""

    def __init__(
        self, engine: Engine, micro_batches: Sequence[MicroBatch], samples: float, seed: int
    ) -> None:
        self._engine, self._micro_batches, self._samples, self._seed = engine, micro_batches, samples, seed
        self._ahead: list[Tensor] = []
        self._total: Tensor | None = None

    def run_ahead(self, task: PoolingTask, index: int) -> None:
        engine, micro_batch = self._engine, self._micro_batches[index]
        self.seed_pass(index)
        with torch.no_grad():
            tally = engine.forward(
                partial(task.tally, engine.model, to_device(bare(micro_batch.batch), engine.device))
            )
        self._ahead.append(tally * bool(micro_batch.samples))

    def seed_pass(self, index: int) -> None:
        """So that both runs of a pass have the same dropout and jitter."""
        engine = self._engine
        if len(self._micro_batches) > 1:
            seed_everything(
                derive_seed(self._seed, "pass", engine.steps, engine.world.rank, index), engine.device
            )

    def __call__(self, own: Tensor) -> tuple[Tensor, float]:
        if self._total is None:
            total = torch.stack([own, *self._ahead]).double().sum(0).cpu()
            self._engine.meet("the sum of the step's tallies")
            self._engine.world.sum_tensor(total)
            self._total = total.to(own.device)
        return self._total, self._samples
