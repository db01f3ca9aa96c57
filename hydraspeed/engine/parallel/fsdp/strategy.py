"""Stage 3. FSDP2 gathers each unit for its passes, and reduce-scatters its gradients after them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parallel.buckets import UNEVEN_ZERO_GRAD
from hydraspeed.engine.parallel.fsdp.collectives import all_gather_whole, connect, reduce_scatter_whole
from hydraspeed.engine.parallel.fsdp.lockstep import lockstep_of
from hydraspeed.engine.parallel.fsdp.passes import Passes
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter, Unit
from hydraspeed.engine.parallel.strategy import Strategy
from hydraspeed.engine.parameters import Entry, Shard
from hydraspeed.errors import TrainingError
from hydraspeed.heap import HeapTrimmer
from hydraspeed.private.torch import local_values

T = TypeVar("T")


class FSDPFlags(NamedTuple):
    used: list[bool]
    # Whether a rank has cleared its shard of the gradient.
    missing: list[bool]


class FullySharded(Strategy):
    overlaps = reduces_every_pass = True
    # Whether there is an optimizer. Without one, a gradient may only be passing through the model.
    is_trained = True

    def __init__(self, units: Sequence[Unit], exchange: Exchange) -> None:
        self.sharded = {parameter.entry: parameter for unit in units for parameter in unit.parameters}
        super().__init__(list(self.sharded))
        self.units, self.exchange, self.lockstep = units, exchange, lockstep_of(exchange.world)
        self._trim_heap, self._streams = HeapTrimmer(), set[Hashable]()
        for unit in units:
            connect(unit, self.lockstep, exchange, self._before_allocating)
        # FSDP takes the first unit that runs for the root, and may move the shards then.
        with torch.no_grad():
            units[-1].module(lambda: None)
        for unit in units:
            unit.gather_first()
        for parameter in self.sharded.values():
            self._adopt(parameter)
        self.passes = Passes(units, self.lockstep, exchange, self.hooks)

    def forward(self, work: Callable[[], T]) -> T:
        return self.passes.forward(work)

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        self.passes.backward(loss, retain_graph)
        self.reduce_late_gradients("the end of a backward pass")
        self.exchange.free_buffers()

    def finish_sending(self) -> FSDPFlags:
        self.reshard()
        self.reduce_late_gradients("the end of the step")
        parameters = self.sharded.values()
        return FSDPFlags([each.used for each in parameters], [each.gradient() is None for each in parameters])

    def assign_grads(self, agreed: FSDPFlags) -> None:
        for (entry, parameter), used, missing in zip(self.sharded.items(), *agreed, strict=True):
            if used and missing:
                raise TrainingError(UNEVEN_ZERO_GRAD)
            entry.used, gradient = used, parameter.gradient() if used else None
            for shard in entry.shards or ():
                shard.grad = None if gradient is None else local_values(gradient)

    def reset(self) -> None:
        super().reset()
        self.passes.plans.note_update()
        self.exchange.free_buffers()

    def reshard(self) -> None:
        """Free the whole weights that a forward pass has left behind, and which an update would make stale."""
        self.passes.reshard()
        self.wait_for_fsdp()

    def read(self, entry: Entry) -> Tensor:
        return all_gather_whole(entry.parameter, self.exchange).detach()

    def write(self, entry: Entry, whole: Tensor) -> None:
        entry.set_unrounded(whole)

    def wait_for_fsdp(self) -> None:
        """Before shards are touched. FSDP's own streams read the weights', and write the gradients'."""
        accelerator = self.exchange.accelerator
        for stream in self._streams:
            accelerator.order(stream, accelerator.stream())
        if any(unit.is_offloaded for unit in self.units):
            accelerator.synchronize()

    def make_fsdp_wait(self) -> None:
        """After shards were written in mid-pass. At the start of a pass, FSDP waits by itself."""
        accelerator = self.exchange.accelerator
        for stream in self._streams:
            accelerator.order(accelerator.stream(), stream)

    @torch.no_grad()
    def reduce_late_gradients(self, where: str) -> None:
        """Those that reached a parameter after FSDP had reduced its unit. Every rank calls this at `where`."""
        late = [each.gathered.grad is not None for each in self.sharded.values()]
        if not self.lockstep.meet(where, any(late)):
            return
        self.wait_for_fsdp()
        for each, is_late in zip(self.sharded.values(), self.exchange.world.agree(late), strict=True):
            if not is_late:
                continue
            if each.gathered.grad is None:
                each.gathered.grad = torch.zeros_like(each.gathered)
            mean, total = reduce_scatter_whole(each.gathered.grad, self.exchange), each.gradient()
            assert total is not None
            local_values(total).add_(mean[: len(each.values)].to(each.values.device))
            each.gathered.grad, each.arrived = None, False

    def _before_allocating(self) -> None:
        self._streams.add(self.exchange.accelerator.stream())
        if not self.exchange.accelerator.is_gpu:
            self._trim_heap()

    def _clear_grads(self) -> None:
        for entry, parameter in self.sharded.items():
            parameter.set_gradient(None)
            for shard in entry.shards or ():
                shard.grad = None

    def _adopt(self, parameter: ShardedParameter) -> None:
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
        if parameter.values.dtype != self.exchange.dtype:
            self.hooks.before_accumulation(gathered, partial(self._refuse_without_master, parameter))
        self.hooks.after_accumulation(gathered, partial(_note_arrival, parameter))

    def _refuse_without_master(self, parameter: ShardedParameter, gradients: object) -> tuple[None]:
        if self.is_trained:
            self.lockstep.refuse(
                f"{parameter.entry.name} was frozen when the model was sharded, so with half_weights it has no fp32 "
                "master, and ZeRO stage 3 cannot add one. Use stage 2, or freeze it after initialize() or in "
                "after_step()."
            )
        return (None,)


def _note_arrival(parameter: ShardedParameter, gathered: Tensor) -> None:
    if gathered.grad is not None:
        parameter.used = parameter.arrived = True
