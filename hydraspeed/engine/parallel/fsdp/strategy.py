"""Stage 3's reducer. FSDP2 gathers each unit for its passes, and reduce-scatters its gradients after them."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags
from hydraspeed.engine.implicit.external_backward import ForeignPasses
from hydraspeed.engine.implicit.sharded_modules import guard_modules
from hydraspeed.engine.implicit.sharded_weights import guard
from hydraspeed.engine.parallel.fsdp.collectives import all_gather_whole, connect
from hydraspeed.engine.parallel.fsdp.lockstep import lockstep_of
from hydraspeed.engine.parallel.fsdp.passes import Passes
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter, Unit, local_values
from hydraspeed.engine.parallel.fsdp.whole_access import WholeAccess
from hydraspeed.engine.parallel.strategy import UNEVEN_ZERO_GRAD, Reducer
from hydraspeed.engine.parameters import Entry, Shard
from hydraspeed.errors import TrainingError
from hydraspeed.heap import HeapTrimmer

T = TypeVar("T")


class FSDPReducer(Reducer):
    reduces_every_pass = True
    survives_a_failed_pass = False

    def __init__(
        self, model: nn.Module, units: Sequence[Unit], exchange: Exchange, foreign_passes: ForeignPasses
    ) -> None:
        self._sharded = [parameter for unit in units for parameter in unit.parameters]
        super().__init__([parameter.entry for parameter in self._sharded])
        self._units = units
        self._exchange = exchange
        self._lockstep = lockstep_of(exchange.world)
        self._access = WholeAccess(units, self._lockstep, exchange, foreign_passes.loss_scale)
        trim_heap = HeapTrimmer()
        for unit in units:
            connect(unit, self._lockstep, exchange, trim_heap)
        # FSDP takes the first unit that runs for the root, and may move the shards then.
        with torch.no_grad():
            units[-1].module(lambda: None)
        for unit in units:
            unit.gather_first()
        for parameter in self._sharded:
            self._adopt(parameter, foreign_passes)
        self._passes = Passes(units, self._access)
        self._passes.wrap_forwards(model, self.hooks)
        foreign_passes.after.append(self._passes.after_backward)
        guard_modules(model, self._sharded, self._lockstep, self.hooks)

    def forward(self, work: Callable[[], T]) -> T:
        return self._passes.forward(work)

    def meet(self, where: str) -> None:
        self._lockstep.meet(where)

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        self._passes.backward(loss, retain_graph)
        self._exchange.free_buffers()

    def finish_sending(self) -> Flags:
        self.reshard()
        accelerator = self._exchange.accelerator
        # FSDP waits itself, except after a bare pass that met none of its outputs.
        for stream in {unit.stream for unit in self._units if unit.stream}:
            accelerator.order(stream, accelerator.stream())
        if self._sharded and self._sharded[0].values.device != accelerator.device:
            accelerator.synchronize()
        self._access.reduce_late_gradients("the end of the step")
        missing = [self._access.sharded_gradient(parameter) is None for parameter in self._sharded]
        return {"used": [parameter.used for parameter in self._sharded], "missing": missing}

    def assign_grads(self, agreed: Flags) -> None:
        for parameter, used, missing in zip(self._sharded, agreed["used"], agreed["missing"], strict=True):
            if used and missing:
                raise TrainingError(UNEVEN_ZERO_GRAD)
            gradient = self._access.sharded_gradient(parameter) if used else None
            parameter.entry.used = bool(used)
            for shard in parameter.entry.shards or ():
                shard.grad = None if gradient is None else local_values(gradient)

    def clear_grads(self) -> None:
        for parameter in self._sharded:
            self._access.set_gradient(parameter, None)
            for shard in parameter.entry.shards or ():
                shard.grad = None

    def begin_update(self) -> None:
        self._access.require_none_held()
        super().begin_update()

    def reset(self) -> None:
        self._access.require_none_held()
        self.clear_grads()
        self._passes.plans.note_update()
        self._access.note_change(None, is_gradient=False)
        self._exchange.free_buffers()

    def reshard(self) -> None:
        self._passes.reshard()
        self._access.take_held_edits()

    def in_passes(self) -> dict[Tensor, Entry]:
        return {each.gathered: each.entry for each in self._sharded}

    def whole_copy(self, entry: Entry) -> Tensor:
        return all_gather_whole(entry.parameter, self._exchange).detach()

    def _adopt(self, parameter: ShardedParameter, foreign_passes: ForeignPasses) -> None:
        """Move over to FSDP's tensors what the user has attached to the original."""
        original, sharded, gathered = parameter.original, parameter.sharded, parameter.gathered
        # Plain values, on which an optimizer is far quicker than on a DTensor.
        parameter.entry.shards = [Shard(parameter.start, parameter.values)] if len(parameter.values) else []
        for form in (sharded, gathered):
            vars(form).update(parameter.entry.attributes)
        if original._backward_hooks:
            gathered._backward_hooks, original._backward_hooks = original._backward_hooks, None
        if original._post_accumulate_grad_hooks:
            sharded._post_accumulate_grad_hooks = original._post_accumulate_grad_hooks
            original._post_accumulate_grad_hooks = OrderedDict()
        if parameter.values.dtype != self._exchange.dtype:
            self.hooks.before_accumulation(gathered, partial(self._refuse_without_master, parameter))
        foreign_passes.watch(gathered)
        self.hooks.after_accumulation(gathered, partial(_note_arrival, parameter))
        for form in (original, sharded):
            self.hooks.before_accumulation(form, partial(self._pass_on, parameter))
        guard(parameter, self._access)

    def _refuse_without_master(self, parameter: ShardedParameter, gradients: object) -> None:
        self._lockstep.refuse(
            f"{parameter.entry.name} was frozen when the model was sharded, so with half_weights it has no fp32 "
            "master, and ZeRO stage 3 cannot add one. Use stage 2, or freeze it after initialize() or in after_step()."
        )

    def _pass_on(self, parameter: ShardedParameter, gradients: tuple[Tensor | None]) -> tuple[None]:
        """A custom autograd function takes a guarded parameter as it is, so its gradient arrives there."""
        [gradient] = gradients
        if isinstance(gradient, DTensor):
            self._lockstep.refuse(
                f"The loss depends on one rank's shard of {parameter.entry.name}. Use the parameter itself, without "
                "to_local() or full_tensor()."
            )
        if gradient is not None:
            parameter.gathered.backward(gradient.to(parameter.gathered.device))
        return (None,)


def _note_arrival(parameter: ShardedParameter, gathered: Tensor) -> None:
    if gathered.grad is not None:
        parameter.used = parameter.arrived = True
