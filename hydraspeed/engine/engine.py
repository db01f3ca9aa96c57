"""One training step, top to bottom: forward, backward, reduce, step. docs/architecture.md lists its files.

The contract:
- The parameters are fixed when the engine is built. After a change of what is trained, call `rebuild`.
- The model runs inside `forward`, and leaves its weights as they are. Its losses go to `backward`.
- Elsewhere, weights are read and edited through `gathered`, and gradients are read through `gradient`.

For code that keeps no such rules, `implicit/` has a subclass that watches it and makes these calls.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hydraspeed.accelerator import Wait
from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.average import MovingAverage
from hydraspeed.engine.model import half_weights
from hydraspeed.engine.model.placement import prepare
from hydraspeed.engine.model.same_start import require_same_start
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.optim.scaling import LossScale, Spikes, clip_factor, gradient_norm
from hydraspeed.engine.parallel.assignment import Assignment
from hydraspeed.engine.parallel.param_sync import ParamSync
from hydraspeed.engine.parallel.replicas import average_replicas
from hydraspeed.engine.parallel.strategy import Strategy
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.engine.whole import WholeWeights, whole_gradient
from hydraspeed.errors import TrainingError

T = TypeVar("T")
MAX_SKIPS_IN_A_ROW = 20


class Engine:
    """Unless a method says otherwise, every rank calls it, at the same point."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        world: World,
        settings: EngineSettings,
        blocks: Sequence[nn.Module] | None = None,
    ) -> None:
        self.model, self.optimizer, self.world, self.settings = model, optimizer, world, settings
        self.steps = self.skipped_steps = self.skips_in_a_row = 0
        self.grad_norm: float | None = None
        self.loss_scale, self.spikes = LossScale(settings), Spikes(settings.skip_spikes)
        self.average = None if settings.ema_decay is None else MovingAverage(settings.ema_decay)
        # What has to be taken off the user's objects, when `close` is called or the engine is dropped.
        self.cleanup = ExitStack()
        self.close = weakref.finalize(self, self.cleanup.close)
        self.close.atexit = False

        self.table = ParameterTable(model, optimizer)
        half = WIRE_DTYPES[settings.precision] if settings.half_weights else None
        dtype, accelerator = prepare(self.table, world, half)
        self.uses_tf32 = accelerator.settle_tf32()
        require_same_start(self.table, settings, world)
        self.exchange, self.device = Exchange(settings, world, dtype, accelerator), accelerator.device
        self.cleanup.callback(self.exchange.close)
        self.assignment, self.sharded_optimizer, self._param_sync = self._make_parts()
        self.cleanup.callback(self.assignment.remove_hooks)
        self._assign_masters(self.assignment.place_model(blocks))
        if half is not None:
            self.cleanup.enter_context(half_weights.attached(self.table))
        self.cleanup.callback(self._param_sync.remove)

    @property
    def strategies(self) -> list[Strategy]:
        return self.assignment.strategies

    @property
    def sender(self) -> Strategy:
        """The one strategy that sends during a backward pass. The others send after it."""
        return self.strategies[0]

    def forward(self, work: Callable[[], T]) -> T:
        """Run anything that uses the model, with its weights at hand and in the compute type."""
        with self.autocast():
            return self.assignment.fsdp.forward(work) if self.assignment.fsdp else work()

    def backward(self, loss: Tensor, *, last: bool, retain_graph: bool = False) -> None:
        """Add this rank's gradient of `loss` to the step. Below stage 3, ranks may differ in their passes.

        `last` says that no further pass follows, so that gradients can leave while this one runs. If it is
        wrong, that costs time and never changes the result.
        """
        self.wait_for_params()
        if self.loss_scale.value != 1:
            loss = loss.float() * self.loss_scale.value
        self.sender.backward(loss, last, retain_graph)

    def reduce(self, flags: T = None, across_replicas: bool = True) -> T:  # type: ignore[assignment]
        """Turn the ranks' gradients into their mean. The caller's flags come back as the ranks' maximum.

        A step may call it several times. Without `across_replicas`, a shard gets only its own group's mean.
        """
        self.wait_for_params()
        return self._reduce(self.strategies, flags, across_replicas)

    def step(self) -> bool:
        """After `reduce`: clip the gradient and apply it. False if it was not finite, or was a spike.

        That gradient is the `.grad` of `table.replicated()` and `table.shards()`, still times the loss scale.
        """
        with self.exchange.clock.phase("optimizer"):
            norm = self.grad_norm = gradient_norm(self.table, self.exchange) / self.loss_scale.value
            applies = math.isfinite(norm) and not self.spikes.observe(norm)
            pending = self._update(clip_factor(norm, self.settings.clip_norm)) if applies else {}
            self.reset_gradients()
            if pending:
                self._param_sync.defer_param_sync(pending)
        self._count_step(skipped=not applies, overflowed=not math.isfinite(norm))
        return applies

    def _reduce(self, strategies: Sequence[Strategy], flags: T, across_replicas: bool) -> T:
        with self.exchange.clock.phase("exchange"):
            own, flags = self.world.agree(([each.finish_sending() for each in strategies], flags))
            for strategy, its_flags in zip(strategies, own, strict=True):
                strategy.assign_grads(its_flags)
            if across_replicas:
                shards = (
                    shard for each in strategies for entry in each.entries for shard in entry.shards or ()
                )
                average_replicas([shard.grad for shard in shards if shard.grad is not None], self.exchange)
        return flags

    def _update(self, factor: float) -> dict[Entry, Wait]:
        assert self.sharded_optimizer is not None
        if self.average is not None:
            self.average.track(entry for entry in self.table if entry.used)
        self.sharded_optimizer.step(factor / self.loss_scale.value)
        return self.refresh_weights(may_defer=self.settings.overlap)

    def _count_step(self, skipped: bool, overflowed: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if overflowed and not self.loss_scale.can_shrink else 0
        self.loss_scale.update(overflowed=overflowed)
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"The gradient was not finite in {self.skips_in_a_row} steps in a row, so all of them were "
                "skipped. Look for NaN or inf in the data and the loss, or lower the learning rate."
            )

    # Around a step.

    def autocast(self) -> AbstractContextManager[object]:
        if self.settings.precision == "fp32":
            return nullcontext()
        # The cache would hold a copy of every weight that FSDP has gathered.
        cached = self.settings.stage < 3
        return torch.autocast(self.device.type, WIRE_DTYPES[self.settings.precision], cache_enabled=cached)

    def meet(self, where: str) -> None:
        """Before a collective of the caller's own. Stage 3's must not be taken for it."""
        if self.assignment.fsdp:
            self.assignment.fsdp.lockstep.meet(where)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Between `reduce` and `step`: a copy of the whole mean, without the loss scale. None if no rank had one."""
        whole = whole_gradient(self.table[parameter], self.exchange)
        return None if whole is None else whole / self.loss_scale.value

    def zero_grad(self) -> None:
        """Drop what has accumulated in this step."""
        for strategy in self.strategies:
            strategy.zero_grad()
        for entry in self.assignment.unowned:
            entry.parameter.grad = None

    def reset_gradients(self) -> None:
        """Begin a new step."""
        for strategy in self.strategies:
            strategy.reset()

    # Between steps.

    @contextmanager
    def gathered(self) -> Iterator[WholeWeights]:
        """Inside, `weights[parameter]` reads or sets the whole of a weight, unrounded."""
        self.settle_weights()
        yield WholeWeights(self.table, self.exchange, self.assignment.fsdp)

    def rebuild(self) -> list[Strategy]:
        """Take in what has been unfrozen, or added to the optimizer. Returns the strategies that are new."""
        self.wait_for_params()
        return self._assign_masters(self.assignment.rebuild())

    def wait_for_params(self) -> None:
        """With `overlap`, wait for the weights that `step` has left on their way. A rank may do so alone."""
        self._param_sync.wait_for_params()

    def settle_weights(self) -> None:
        """Before shards or masters are read or written."""
        self.wait_for_params()
        if self.assignment.fsdp:
            self.assignment.fsdp.reshard()

    def refresh_weights(self, may_defer: bool = False) -> dict[Entry, Wait]:
        """After shards or masters were written. Returns the weights that are still on their way."""
        pending = {entry: wait for each in self.strategies for entry, wait in each.refresh_weights().items()}
        if may_defer:
            return pending
        for wait in pending.values():
            wait()
        return {}

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the model has the moving average's weights, if there is one."""
        return nullcontext() if self.average is None else self.swapped(self.average)

    @contextmanager
    def swapped(self, average: MovingAverage) -> Iterator[None]:
        self.settle_weights()
        averages, weights = average.pairs()
        trained = [weight.clone() for weight in weights]
        self._set_shards(weights, averages)
        yield
        self._set_shards(weights, trained)

    def _set_shards(self, shards: list[Tensor], values: list[Tensor]) -> None:
        self.settle_weights()
        for shard, new in zip(shards, values, strict=True):
            shard.copy_(new)
        self.refresh_weights()
        self.reset_gradients()

    def _make_parts(self) -> tuple[Assignment, ShardedOptimizer | None, ParamSync]:
        shared = self.table, self.exchange, self.settings
        return (
            Assignment(*shared),
            ShardedOptimizer(*shared) if self.optimizer else None,
            ParamSync(self.table),
        )

    def _assign_masters(self, strategies: list[Strategy]) -> list[Strategy]:
        if self.sharded_optimizer is not None:
            new = {entry for strategy in strategies for entry in strategy.entries}
            self.sharded_optimizer.add([entry for entry in self.table if entry in new])
        return strategies
