"""One training step, top to bottom: forward, backward, reduce, update. docs/architecture.md has a diagram."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hydraspeed.accelerator import Wait
from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags, World
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.average import MovingAverage
from hydraspeed.engine.implicit.consistency import StepCheck, is_check_due, require_same_start
from hydraspeed.engine.implicit.external_backward import ForeignPasses
from hydraspeed.engine.implicit.gradient_hooks import check_hooks
from hydraspeed.engine.implicit.stale_views import StaleViews
from hydraspeed.engine.implicit.wide_edits import WideEdits
from hydraspeed.engine.model import half_weights
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.model.placement import prepare
from hydraspeed.engine.optim.loss_scale import LossScale
from hydraspeed.engine.optim.norm import gradient_norm
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.optim.spikes import Spikes
from hydraspeed.engine.parallel.param_sync import Gates
from hydraspeed.engine.parallel.strategies import Reducers
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.errors import TrainingError

T = TypeVar("T")
MAX_SKIPS_IN_A_ROW = 20

# For each parameter, what closes its engine. Two engines' hooks on one would fight.
_closers = WeakIdKeyDictionary()


class Engine:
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
        self.loss_scale = LossScale(settings)
        self.spikes = Spikes(settings.skip_spikes)
        self.average = None if settings.ema_decay is None else MovingAverage(settings.ema_decay)
        self.foreign_passes = ForeignPasses(self.loss_scale)
        # What has to be taken off the user's objects, when `close` is called or the engine is dropped.
        self.cleanup = ExitStack()
        self.cleanup.callback(self.foreign_passes.close)
        self.close = weakref.finalize(self, self.cleanup.close)
        self.close.atexit = False
        for parameter in model.parameters():
            if parameter in _closers:
                _closers[parameter]()

        half = WIRE_DTYPES[settings.precision] if settings.half_weights else None
        self.table = ParameterTable(model, optimizer)
        self._stale_views = StaleViews(self.table)
        dtype, accelerator = prepare(self.table, world, half)
        self.device = accelerator.device
        require_same_start(self.table, settings, world)
        self.exchange = Exchange(settings, world, dtype, accelerator)
        self.sharded_optimizer = (
            None if optimizer is None else ShardedOptimizer(optimizer, self.table, self.exchange, settings)
        )
        give_masters = self.sharded_optimizer.add if self.sharded_optimizer else lambda entries: None
        self.reducers = Reducers(self.table, self.exchange, settings, self.foreign_passes, give_masters)
        self.cleanup.callback(self.reducers.close)
        self.reducers.place_model(blocks)
        if half is not None:
            half_weights.attach(self.table, hooks := Hooks())
            self.cleanup.callback(hooks.remove)
            self.cleanup.callback(half_weights.release, self.table)
        self.edits = WideEdits(self.table)
        self.cleanup.callback(self.edits.stop)
        self._gates = Gates(self.table, self.edits.class_of)
        self.cleanup.callback(self._gates.remove)
        self.foreign_passes.before.append(self._gates.open_all)
        self._check = StepCheck(self.table, world)
        self._check.note_weights()
        self._agreed: Flags = {}
        for parameter in model.parameters():
            _closers[parameter] = self.close
        if half is not None:
            self.edits.watch(self._weights())

    def forward(self, work: Callable[[], T]) -> T:
        """Run anything that uses the model, with its weights at hand and in the compute type."""
        with self.autocast(), self.edits.in_pass():
            return self.reducers.first.forward(work)

    def autocast(self) -> AbstractContextManager[object]:
        if self.settings.precision == "fp32":
            return nullcontext()
        # The cache would hold a copy of every weight that FSDP has gathered.
        cached = self.settings.stage < 3
        return torch.autocast(self.device.type, WIRE_DTYPES[self.settings.precision], cache_enabled=cached)

    def backward(self, loss: Tensor, *, last: bool, retain_graph: bool = False) -> None:
        """Add this rank's gradient of `loss` to the step.

        `last` says that no further pass follows, so that gradients can leave while this one runs. If it is
        wrong, that costs time and never changes the result.
        """
        self.require_usable()
        self.finish_update()
        if self.loss_scale.value != 1:
            loss = loss.float() * self.loss_scale.value
        self._check_hooks(accumulates=not last and not retain_graph)
        with self.foreign_passes.own_pass(), self.edits.paused():
            self.reducers.first.backward(loss, last, retain_graph)

    def reduce(self, flags: Flags | None = None) -> Flags:
        """Turn the ranks' gradients into their mean. The caller's flags come back as the ranks' maximum."""
        self.finish_update()
        self._check_hooks(accumulates=self.foreign_passes.divisor > 1)  # A script's passes may all be bare.
        with self.exchange.clock.phase("exchange"), self.edits.paused():
            self._agreed = self.reducers.reduce({**(flags or {}), **self._check.flags(self.steps)})
        return self._agreed

    def update(self) -> bool:
        """Clip the reduced gradient and apply it. False if it was not finite or a spike, on all ranks alike."""
        assert self.sharded_optimizer is not None
        with self.exchange.clock.phase("optimizer"), self.edits.paused():
            self._check.check(self._agreed)
            norm = self.grad_norm = gradient_norm(self.table, self.exchange) / self.loss_scale.value
            pending: dict[Entry, Wait] = {}
            applies = math.isfinite(norm) and not self.spikes.observe(norm)
            if applies:
                self._stale_views.retire()
                if self.average is not None:
                    self.average.track(entry for entry in self.table if entry.used)
                factor = self._clip_factor(norm) / self.loss_scale.value
                for reducer in self.reducers:
                    reducer.begin_update()
                self.sharded_optimizer.step(factor)
                for reducer in self.reducers:
                    pending |= reducer.refresh_weights()
            self.reset_gradients()
            self._check.note_weights()
            if pending:
                self._gates.close(pending)
        self._count_step(skipped=not applies, overflowed=not math.isfinite(norm))
        return applies

    def finish_update(self) -> None:
        """With `overlap`, wait for what `update` has left under way. A weight that is read does so by itself."""
        self._gates.open_all()

    def update_average(self, take_edits: bool) -> None:
        """After an update that was not skipped. `take_edits`: the weights may have been edited since."""
        if take_edits and self.settings.half_weights and any(self.world.max([self.edits.are_ahead()])):
            # Now, so that the next pass has the weights that a run would load from this step's checkpoint.
            self.finish_update()
            self.reducers.take_edits()
            self._set_weights([], [])
        if self.average is None:
            return
        # A rank's own shards are ready before the others' have arrived.
        if take_edits or any(entry.shards is None for entry in self.average.entries):
            self.finish_update()
        for reducer in self.reducers if take_edits else ():
            reducer.take_edits()
        self.average.update()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Between two steps, on every rank. Inside, the model has the average's weights, if there is one."""
        if self.average is None:
            yield
            return
        self.finish_update()
        for reducer in self.reducers:
            reducer.take_edits()
        averages, weights = self.average.pairs()
        trained = [weight.clone() for weight in weights]
        self._set_weights(weights, averages)
        yield
        self._set_weights(weights, trained)

    def zero_grad(self) -> None:
        """Drop what has accumulated in this step."""
        self.reducers.zero_grad()

    def gather_gradients(self) -> None:
        """After `reduce`, in place of `update`: go on with the step, with the whole mean in each `.grad`.

        Averaging that again leaves it as it is, so the caller may edit it, or add to it, before the next `reduce`.
        """
        for reducer in self.reducers:
            reducer.gather_grads()

    def reset_gradients(self) -> None:
        """Begin a new step. Every rank calls this."""
        for reducer in self.reducers:
            reducer.reset()

    def require_usable(self) -> None:
        if not self.close.alive:
            raise TrainingError("This engine was destroyed, or its model was given to a newer engine.")
        if self.optimizer is None:
            raise TrainingError("This engine has no optimizer. Pass one to initialize().")

    def _weights(self) -> dict[Tensor, Entry]:
        return {entry.parameter: entry for entry in self.table} | self.reducers.first.in_passes()

    def _check_hooks(self, accumulates: bool) -> None:
        sees_a_mean = not accumulates and self.loss_scale.value == 1
        if is_check_due(self.steps) and (self.world.size > 1 or not sees_a_mean):
            check_hooks(self._weights(), may_add=sees_a_mean)

    def _set_weights(self, weights: list[Tensor], values: list[Tensor]) -> None:
        self.reducers.first.reshard()
        for weight, new in zip(weights, values, strict=True):
            weight.copy_(new)
        for reducer in self.reducers:
            reducer.refresh_weights()
        self.reset_gradients()

    def _clip_factor(self, norm: float) -> float:
        # The formula of torch.nn.utils.clip_grad_norm_.
        limit = self.settings.clip_norm
        return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))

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
