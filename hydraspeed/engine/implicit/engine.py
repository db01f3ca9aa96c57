"""The engine for code that uses weights and gradients as in plain PyTorch: a script, or a user's task.

| Such code may | Which is seen by | And leads to |
|---|---|---|
| unfreeze a weight, or add one to the optimizer | a flag in the step's message | `rebuild` |
| call `loss.backward()` itself | `external_backward` | the loss scale and the pass's end, as in `backward` |
| edit a half weight | `master_edits` and `watched` | the same edit of its master |
| keep a reference to a weight that is on its way | `references` | `wait_for_param` |
| keep a view of a weight, or give it new memory | `mirrors` and `stale_views` | copies around the step, or a refusal |
| use a weight outside its block at stage 3 | `fsdp` and what it imports | a gather, and a write-back |
| read `optimizer.state[weight]` | `optimizer_state` | this rank's part of it |
| do what would part the ranks, or depend on the split | `consistency` and `gradient_hooks` | a refusal |
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.implicit.consistency import StepCheck, is_check_due
from hydraspeed.engine.implicit.external_backward import ExternalBackwardHooks
from hydraspeed.engine.implicit.fsdp import WatchedFSDP
from hydraspeed.engine.implicit.gradient_hooks import check_hooks
from hydraspeed.engine.implicit.master_edits import MasterEdits, sync_master_weights
from hydraspeed.engine.implicit.mirrors import MirroredShards
from hydraspeed.engine.implicit.optimizer_state import WatchedOptimizer
from hydraspeed.engine.implicit.references import ReferenceSync
from hydraspeed.engine.implicit.stale_views import StaleViews
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.optim.scaling import gradient_values
from hydraspeed.engine.parallel.assignment import Assignment
from hydraspeed.engine.parallel.fsdp.unit import Unit
from hydraspeed.engine.parallel.param_sync import ParamSync
from hydraspeed.engine.parallel.sharded import Sharded
from hydraspeed.engine.parallel.strategy import Strategy
from hydraspeed.engine.parameters import Entry, ParameterTable, parameters_of

T = TypeVar("T")
# For each parameter, what closes its engine. Two engines' hooks on one would fight.
_closers = WeakIdKeyDictionary()


class ImplicitEngine(Engine):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        world: World,
        settings: EngineSettings,
        blocks: Sequence[nn.Module] | None = None,
    ) -> None:
        for parameter in model.parameters():
            if parameter in _closers:
                _closers[parameter]()
        self._stale_views = StaleViews([*model.parameters(), *parameters_of(optimizer)])
        super().__init__(model, optimizer, world, settings, blocks)
        self._stale_views.warn(self.table)
        self.external_backward.before.append(self._param_sync.wait_for_params)
        self._check = StepCheck(self.table, self.exchange)
        for parameter in model.parameters():
            _closers[parameter] = self.close
        if settings.half_weights:
            self.cleanup.callback(self.edits.stop)
            self.edits.watch(self._weights())

    def forward(self, work: Callable[[], T]) -> T:
        with self.edits.in_pass():
            return super().forward(work)

    def backward(self, loss: Tensor, *, last: bool, retain_graph: bool = False) -> None:
        self.wait_for_params()
        self._check_hooks(accumulates=not last and not retain_graph)
        with self.external_backward.own_pass(), self.edits.paused():
            super().backward(loss, last=last, retain_graph=retain_graph)

    def reduce(self, flags: T = None, across_replicas: bool = True) -> T:  # type: ignore[assignment]
        self.wait_for_params()
        self._check_hooks(
            accumulates=self.external_backward.divisor > 1
        )  # A script's passes may all be bare.
        with self.edits.paused():
            own = flags, self._needs_rebuilding(), self._check.flags(self.steps)
            flags, needs_rebuilding, self._agreed = super().reduce(own, across_replicas)
            if needs_rebuilding:
                self._reduce(self.rebuild(), None, across_replicas)
        return flags

    def step(self) -> bool:
        with self.edits.paused():
            self._check.check(self._agreed)
            applied = super().step()
        self._check.note_weights()
        return applied

    def _update(self, factor: float) -> dict[Entry, Wait]:
        self._stale_views.retire(self.table)
        if isinstance(fsdp := self.assignment.fsdp, WatchedFSDP):
            fsdp.access.require_none_held()
        self._sync_master_weights()
        return super()._update(factor)

    def settle_weights(self) -> None:
        super().settle_weights()
        self._sync_master_weights()

    def after_edits(self) -> None:
        """Between steps: so that the next pass has the weights that a run would load from a checkpoint of these."""
        if self.settings.half_weights and self.world.agree(self.edits.are_ahead()):
            self.settle_weights()
            self.refresh_weights()
            self.reset_gradients()
        elif self.average is not None:
            self.settle_weights()

    def gather_gradients(self) -> None:
        """After `reduce`, in place of `step`: go on with the step, with the whole mean in each `.grad`.

        Averaging that again leaves it as it is, so the caller may edit it, or add to it, before the next `reduce`.
        """
        for strategy in self.strategies:
            strategy.gather_grads()

    def restore_gradients(self) -> None:
        """The same without gathering: the mean stays in its shards, and `.grad` is not for the caller."""
        for strategy in self.strategies:
            strategy.restore_grads()

    def grads_are_the_mean(self) -> bool:
        if self.world.size == 1 and not self.assignment.stage:
            return True
        owners = (strategy for strategy in self.strategies if strategy.entries)
        return not self._needs_rebuilding() and all(strategy.grads_are_the_mean for strategy in owners)

    def scale_grads(self, factor: float) -> None:
        whole = (entry.parameter for entry in self.table if not entry.is_dtensor)
        if factor != 1 and (values := gradient_values(whole)):
            torch._foreach_mul_(values, factor)

    def follow_conversions(self) -> list[Entry]:
        """Hook the parameters again that the script has converted and converted back, and return them."""
        # Stage 3 refuses conversions.
        if self.assignment.fsdp or not (converted := self.external_backward.hooks.follow_conversions()):
            return []
        for strategy in self.strategies:
            strategy.hooks.follow_conversions()
        return [self.table[parameter] for parameter in converted]

    def _make_parts(self) -> tuple[Assignment, ShardedOptimizer | None, ParamSync]:
        self.external_backward = ExternalBackwardHooks(self.loss_scale)
        self.cleanup.callback(self.external_backward.hooks.remove)
        self.edits = MasterEdits(self.table, self.exchange.accelerator)
        shared = self.table, self.exchange, self.settings
        return (
            _WatchedAssignment(*shared, self.external_backward),
            WatchedOptimizer(*shared) if self.optimizer else None,
            ReferenceSync(self.table, self.edits.class_of),
        )

    def _needs_rebuilding(self) -> bool:
        is_added = (self.table.get(each) is None for each in parameters_of(self.optimizer))
        return any(is_added) or any(entry.is_trained for entry in self.assignment.unowned)

    def _sync_master_weights(self) -> None:
        for strategy in self.strategies:
            if isinstance(strategy, MirroredShards):
                strategy.sync_master_weights()
        if self.settings.half_weights and (
            whole := [entry for entry in self.table if entry.has_whole_master]
        ):
            masters = [entry.masters[0].tensor.data for entry in whole]
            sync_master_weights(masters, [entry.parameter.data for entry in whole], self.exchange.accelerator)

    def _weights(self) -> dict[Tensor, Entry]:
        """With the tensors that passes use, where those are not the parameters themselves."""
        sharded = self.assignment.fsdp.sharded if self.assignment.fsdp else {}
        return {entry.parameter: entry for entry in self.table} | {
            each.gathered: entry for entry, each in sharded.items()
        }

    def _check_hooks(self, accumulates: bool) -> None:
        sees_a_mean = not accumulates and self.loss_scale.value == 1
        if is_check_due(self.steps) and (self.world.size > 1 or not sees_a_mean):
            check_hooks(self._weights(), may_add=sees_a_mean)


class _WatchedAssignment(Assignment):
    def __init__(
        self,
        table: ParameterTable,
        exchange: Exchange,
        settings: EngineSettings,
        external: ExternalBackwardHooks,
    ) -> None:
        super().__init__(table, exchange, settings)
        self._external = external

    def place_added(self) -> None:
        super().place_added()
        self._watch_unowned()

    def _fully_sharded(self, units: Sequence[Unit]) -> WatchedFSDP:
        return WatchedFSDP(units, self._exchange, self._table.model, self._external)

    def _sharded(self, entries: Sequence[Entry]) -> Sharded:
        return MirroredShards(entries, self._exchange, self._settings)

    def _make_strategies(self, entries: Sequence[Entry], sharded: Sharded | None) -> list[Strategy]:
        self._watch_unowned()  # Before a strategy hooks them, so that these hooks run first.
        return super()._make_strategies(entries, sharded)

    def _watch_unowned(self) -> None:
        for entry in self.unowned:
            self._external.watch(entry.parameter)
