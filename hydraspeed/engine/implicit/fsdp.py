"""Stage 3, for code that uses the model outside `forward`, or uses or edits weights wherever it likes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.implicit.external_backward import ExternalBackwardHooks
from hydraspeed.engine.implicit.master_edits import sync_master_weights
from hydraspeed.engine.implicit.sharded_modules import guard_modules, require_in_place
from hydraspeed.engine.implicit.sharded_weights import guard
from hydraspeed.engine.implicit.whole_access import WholeAccess
from hydraspeed.engine.model.hooks import eager, eager_around_the_model
from hydraspeed.engine.parallel.fsdp.passes import wrap_forward
from hydraspeed.engine.parallel.fsdp.strategy import FullySharded
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter, Unit
from hydraspeed.engine.parameters import Entry
from hydraspeed.private.torch import without_fsdp_hooks, without_subclasses

T = TypeVar("T")
# With offloading beside a GPU: in how many passes a unit's weights are compared with their shards.
_FIRST_PASSES = 16


class WatchedFSDP(FullySharded):
    def __init__(
        self, units: Sequence[Unit], exchange: Exchange, model: nn.Module, external: ExternalBackwardHooks
    ) -> None:
        self._external, self._is_whole = external, False
        # Each gathered parameter's version, as of the last write-back.
        self._versions: dict[ShardedParameter, int] = {}
        # Those that a pass has edited through `.data`, and so may again.
        self._edited_unseen: set[ShardedParameter] = set()
        self._passes_of: Counter[Unit] = Counter()
        super().__init__(units, exchange)
        self.access = WholeAccess(self, external.loss_scale)
        for parameter in self.sharded.values():
            guard(parameter, self.access)
        blocks = {unit.module: unit for unit in units[:-1]}
        for module in model.modules():
            if module in blocks:
                wrap_forward(module, partial(self._run_block, blocks[module]), self.hooks)
            # The parts above the blocks, which generate(), or a script, may call on their own.
            elif module is model or any(each in blocks for each in module.modules()):
                wrap_forward(module, self._run_above_blocks, self.hooks)
        external.after.append(self._after_backward)
        guard_modules(model, list(self.sharded.values()), self.lockstep, self.hooks)

    @eager_around_the_model
    def forward(self, work: Callable[[], T]) -> T:
        if self.passes.is_under_way():
            return work()
        require_in_place(list(self.sharded.values()), self.lockstep)
        self.access.sync_held_edits()
        return super().forward(partial(self._while_gathered, self.units[-1], work))

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        for unit in self.units:
            _show(unit, "gathered")
        super().backward(loss, last, retain_graph)
        self._after_backward()

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Inside, all blocks stay gathered, so a pass without gradients needs no other rank. Every rank calls this."""
        self.reshard()
        self.lockstep.meet("a gathering of the whole model")
        with without_subclasses():
            for unit in self.units:
                unit.module.unshard()
        self.passes.in_pass = self._is_whole = True
        try:
            with without_fsdp_hooks([unit.module for unit in self.units]), torch.no_grad():
                yield
        finally:
            self.passes.in_pass = self._is_whole = False
            self.reshard()

    def reset(self) -> None:
        self.access.require_none_held()
        super().reset()
        self.access.note_change(None, is_gradient=False)

    def reshard(self) -> None:
        super().reshard()
        self.access.sync_held_edits()

    def write(self, entry: Entry, whole: Tensor) -> None:
        entry.parameter.copy_(whole)  # Its guard sees to held copies and to views.

    def _clear_grads(self) -> None:
        super()._clear_grads()
        self.access.note_change(None, is_gradient=True)

    def _adopt(self, parameter: ShardedParameter) -> None:
        self._external.watch(parameter.gathered)
        super()._adopt(parameter)
        self._versions[parameter] = parameter.gathered._version
        for form in (parameter.original, parameter.sharded):
            self.hooks.before_accumulation(form, partial(self._pass_on, parameter))

    def _pass_on(self, parameter: ShardedParameter, gradients: tuple[Tensor | None]) -> tuple[None]:
        """A custom autograd function takes a guarded parameter as it is, so its gradient arrives there."""
        [gradient] = gradients
        if isinstance(gradient, DTensor):
            self.lockstep.refuse(
                f"The loss depends on one rank's shard of {parameter.entry.name}. Use the parameter itself, without "
                "to_local() or full_tensor()."
            )
        if gradient is not None:
            parameter.gathered.backward(gradient.to(parameter.gathered.device))
        return (None,)

    def _after_backward(self) -> None:
        self.access.note_change(None, is_gradient=True)
        for unit in self.units:
            _show(unit, "sharded")

    @eager_around_the_model
    def _run_above_blocks(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.forward(lambda: forward(*args, **kwargs))

    @eager_around_the_model
    def _run_block(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.passes.in_pass:
            self.access.sync_held_edits()
        return self._while_gathered(unit, partial(forward, *args, **kwargs))

    @eager_around_the_model
    def _while_gathered(self, unit: Unit, work: Callable[[], T]) -> T:
        if self._is_whole:
            return work()
        _show(unit, "gathered")
        result = work()
        if unit.is_gathered:
            self._write_back(unit)
        if unit.stays_gathered:
            _show(unit, "sharded")
        return result

    @eager
    @torch.no_grad()
    def _write_back(self, unit: Unit) -> None:
        """Keep what a forward pass has done to the gathered parameters, which FSDP would drop."""
        self._passes_of[unit] += 1
        accelerator, written = self.exchange.accelerator, []
        for each in unit.parameters:
            gathered = each.gathered
            if gathered.requires_grad != each.trainable:
                each.set_requires_grad(gathered.requires_grad)
            edited, self._versions[each] = gathered._version != self._versions[each], gathered._version
            if gathered.data_ptr() != each.memory.data_ptr():
                gathered.data, edited = each.memory.copy_(gathered), True
            if (held := self.access.held.get(each)) is not None:
                sync_master_weights([held], [each.memory], accelerator) if each.is_rounded else held.copy_(
                    each.memory
                )
            # An edit through `.data` leaves no trace, so all is copied, unless that would make the host wait.
            is_tried = unit.is_offloaded and not edited and self._passes_of[unit] <= _FIRST_PASSES
            if is_tried and not torch.equal(each.values.to(gathered), each.gathered_values):
                self._edited_unseen.add(each)
            if edited or each in self._edited_unseen or not unit.is_offloaded:
                written.append(each)
        if not written:
            return
        if plain := [each for each in written if not each.is_rounded]:
            torch._foreach_copy_([each.values for each in plain], [each.gathered_values for each in plain])
        rounded = [each for each in written if each.is_rounded]
        masters, weights = [each.values for each in rounded], [each.gathered_values for each in rounded]
        sync_master_weights(masters, weights, accelerator)
        self.make_fsdp_wait()


@eager
def _show(unit: Unit, form: str) -> None:
    """A unit may stay gathered between passes. The script must still meet only the guarded DTensors."""
    if unit.is_gathered and unit.parameters[0].in_model is not getattr(unit.parameters[0], form):
        for each in unit.parameters:
            for module, name in each.slots:
                setattr(module, name, getattr(each, form))
