"""The training step of one variant, on fake tensors."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from hydraspeed.config.batch import ceil_div
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import MicroBatch
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.model.blocks import find_blocks, recompute
from hydraspeed.plan.fakes import Fakes
from hydraspeed.plan.rank_zero import PlannedAccelerator
from hydraspeed.plan.skipped_blocks import skip_repeats
from hydraspeed.private.torch import tree_leaves, without_dispatch_modes
from hydraspeed.tasks.protocol import Task
from hydraspeed.tracking.memory import MB
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.step import Stepper
from hydraspeed.train.workload import Workload

# The first pass and the last may send what those between do not.
_PASSES_THAT_DIFFER = 3


class FakeSteps:
    """To be used while `fakes` is running."""

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        fakes: Fakes,
        read: Callable[[int], MicroBatch] | None,
        skips_repeats: bool,
    ) -> None:
        """`read` gives a micro-batch of that many samples. Without it, the model's passes are left out."""
        self._fakes, self._read = fakes, read or (lambda samples: MicroBatch(None, samples, {}))
        self._plan = settings.batch.plan(workload.world.size)
        task, model = workload.task, workload.model
        blocks = task.blocks(model)
        if read is None:
            task = cast(Task, _WeightsOnly(model, blocks))
        self._all_passes = task.represents and not self._plan.group
        if settings.backward.recompute:
            recompute(model, blocks, settings.backward.recompute_fraction)
        if skips_repeats:
            skip_repeats(blocks or find_blocks(model), fakes.live)
        as_built = settings.model_copy(update={"compile": False}).with_keys("backward", recompute=False)
        self._engine = workload.build_engine(as_built.without_idle_keys())
        strict = cast(Task, _Strict(task, fakes))
        self._stepper = Stepper(strict, self._engine, workload.world, settings, passes_apart=True)
        self._source, self._prepare = workload.training, None
        if read is not None:
            self._prepare = Preparation(workload, self._engine, is_rehearsal=True, task=strict)
        self._accelerator = cast(PlannedAccelerator, workload.world.accelerator)
        self._omitted = workload.task.pretrained is not None or workload.rebuildable
        self._step(1, 1)  # It makes the optimizer's state.
        if self._accelerator.is_gpu and settings.zero.offload:
            self._leave_out_the_host()

    def close(self) -> None:
        self._engine.close()

    def peak_mb(self, samples: int) -> float:
        """With that many in each pass. A second pass runs beside the first one's gradient."""
        gas = ceil_div(self._plan.largest_share, samples)
        return self._step(samples, gas if self._all_passes else min(gas, 2))[0]

    def as_configured(self) -> tuple[float, int]:
        """The peak, and the bytes that a step sends."""
        plan = self._plan
        passes = plan.gas if self._all_passes else min(plan.gas, _PASSES_THAT_DIFFER)
        peak, sent = self._step(plan.largest_pass, passes)
        return peak, sent[-1] + (plan.gas - passes) * (sent[2] - sent[1] if plan.gas > passes else 0)

    def host_mb(self) -> float:
        """What a rank keeps in host memory: a checkpoint's copy, and what is offloaded."""
        host = self._accelerator.host
        host.peak = host.now
        Checkpointer(self._engine).rehearse_save(self._omitted)
        return host.peak / MB

    def _step(self, samples: int, passes: int) -> tuple[float, list[int]]:
        """A logged one, which needs the most. Returns its peak, and the bytes sent before each pass and by the end."""
        engine, live, sent = self._engine, self._fakes.live, []
        with without_dispatch_modes():
            micro_batch = self._read(samples)
        self._fakes.count(each for each in tree_leaves(micro_batch.batch) if isinstance(each, Tensor))
        gc.collect()
        live.peak, engine.exchange.bytes_sent = live.now, 0
        engine.exchange.start_audit()
        micro_batches = [micro_batch] * passes
        if self._prepare:
            micro_batches = self._prepare(micro_batches, self._source)
        self._stepper.run(
            micro_batches, logged=True, before_pass=lambda _: sent.append(engine.exchange.bytes_sent)
        )
        if engine.average is not None:
            engine.average.update()
        engine.wait_for_params()
        engine.exchange.finish_audit()
        return live.peak / MB, [*sent, engine.exchange.bytes_sent]

    def _leave_out_the_host(self) -> None:
        engine = self._engine
        assert engine.optimizer is not None
        apart = engine.settings.half_weights or engine.settings.stage == 3
        masters = [
            master.tensor for entry in engine.table if apart and entry.shards for master in entry.masters
        ]
        for tensor in (*masters, *tree_leaves(list(engine.optimizer.state.values()))):
            if isinstance(tensor, Tensor) and self._fakes.live.leave_out(tensor.untyped_storage()):
                self._accelerator.host.add(tensor.untyped_storage())


class _Strict:
    """A task whose code may not read fake values."""

    def __init__(self, task: Task, fakes: Fakes) -> None:
        self._task, self._fakes = task, fakes

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._task, name)
        return self._fakes.strictly()(found) if callable(found) else found


class _WeightsOnly:
    """In the place of a task that cannot run: a loss that uses each weight, and keeps no activations."""

    represents = False

    def __init__(self, model: nn.Module, blocks: list[nn.Module] | None) -> None:
        self._blocks = find_blocks(model) if blocks is None else blocks
        for block in self._blocks:
            block.forward = partial(_plus_weights, list(block.modules()))
        inside = {module for block in self._blocks for module in block.modules()}
        self._rest = [module for module in model.modules() if module not in inside]

    def loss_weights(self, given: dict[str, float]) -> dict[str, float]:
        return given

    def losses_of_pass(self, model: nn.Module, batch: Any, samples: int, pool: object) -> dict[str, Tensor]:
        total = _plus_weights(self._rest, torch.zeros(1))
        for block in self._blocks:
            total = block(total)
        return {"weights": total.sum()}


def _plus_weights(modules: list[nn.Module], total: Tensor) -> Tensor:
    for module in modules:
        for weight in module.parameters(recurse=False):
            total = total + weight.sum()
    return total
