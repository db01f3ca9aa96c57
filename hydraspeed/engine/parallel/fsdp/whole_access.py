"""Reads and writes the whole of a sharded weight or gradient, for code that runs outside its block's passes."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.optim.loss_scale import LossScale
from hydraspeed.engine.parallel.fsdp.collectives import all_gather_whole, reduce_scatter_whole
from hydraspeed.engine.parallel.fsdp.lockstep import Lockstep
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter, Unit, local_values

# How long a rank waits for the others, when a script uses a parameter between passes.
PATIENCE_S = 15.0


class WholeAccess:
    def __init__(
        self,
        units: Sequence[Unit],
        lockstep: Lockstep,
        exchange: Exchange,
        loss_scale: LossScale,
    ) -> None:
        self.lockstep, self.device, self.clock = lockstep, exchange.device, exchange.clock
        self.in_pass = False
        self._units = {parameter: unit for unit in units for parameter in unit.parameters}
        self._parameters = list(self._units)
        self._exchange = exchange
        self._loss_scale = loss_scale
        # Changes to a parameter's weight or gradient, and under None to those of all parameters.
        self._changes: Counter[tuple[ShardedParameter | None, bool]] = Counter()
        # For each `holding` that is open: its parameters, its editor, and those found edited so far.
        self._holdings: list[tuple[list[ShardedParameter], int, list[ShardedParameter]]] = []

    def version(self, parameter: ShardedParameter, is_gradient: bool) -> int:
        return self._changes[parameter, is_gradient] + self._changes[None, is_gradient]

    def note_change(self, parameter: ShardedParameter | None, is_gradient: bool) -> None:
        self._changes[parameter, is_gradient] += 1

    # An inference tensor would have no version, by which edits are found.
    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, parameter: ShardedParameter, dtensor: Tensor, is_gradient: bool) -> Tensor:
        """The whole of one of the parameter's DTensors, as a copy. A gradient comes without the loss scale."""
        if dtensor is parameter.sharded and parameter.held is not None:
            return parameter.held.clone()
        if dtensor is parameter.sharded and parameter.is_gathered and not parameter.is_rounded:
            return parameter.memory.clone()
        where = self._wait_for_all(parameter, is_gradient)
        if is_gradient and not self.in_pass:
            self.reduce_late_gradients(where)
        else:
            self.lockstep.meet(where)
        # Detached, since autograd forbids edits of a view that was made under no_grad.
        whole = all_gather_whole(dtensor, self._exchange).detach()
        return whole.div_(self._loss_scale.value) if is_gradient else whole

    def agree_on_edit(self, parameter: ShardedParameter, whole: Tensor) -> None:
        """Each rank keeps only its rows of an edited weight. So that they fit together, rank 0's edit counts."""
        self.lockstep.meet(f"{self._wait_for_all(parameter, is_gradient=False)}, to edit it")
        self._exchange.world.broadcast([whole])

    @torch.no_grad()
    def write(self, parameter: ShardedParameter, dtensor: Tensor, is_gradient: bool, whole: Tensor) -> None:
        if dtensor is parameter.sharded and self._units[parameter].request:
            self._units[parameter].gather()  # What is on its way has the old values.
        own = whole.reshape(-1)[parameter.start : parameter.start + len(parameter.values)]
        local_values(dtensor).copy_(own * self._loss_scale.value if is_gradient else own)
        if dtensor is parameter.sharded and parameter.is_gathered:
            parameter.memory.copy_(whole)

    @contextmanager
    def holding(
        self, parameters: Sequence[ShardedParameter], editor: int
    ) -> Iterator[list[ShardedParameter]]:
        """Inside, using them is no collective, and the editor's edits count. Afterwards the list has the edited.

        Every rank calls this.
        """
        own = [each for each in dict.fromkeys(parameters) if each.held is None]
        # Until the outer one ends, each rank has its own copy.
        outer = [each for each in dict.fromkeys(parameters) if each.held is not None]
        names = zlib.crc32(repr([each.entry.name for each in parameters]).encode())
        self.lockstep.meet(
            f"a gathering of {parameters[0].entry.name} and others ({names:x}) for rank {editor}"
        )
        edited: list[ShardedParameter] = []
        self._holdings.append(([*own, *outer], editor, edited))
        try:
            with torch.inference_mode(False), torch.no_grad():
                for each in own:
                    each.held = all_gather_whole(each.sharded, self._exchange).detach().clone()
            yield edited
            self._take_edits(*self._holdings[-1])
        finally:
            self._holdings.pop()
            for each in own:
                each.held = None

    def take_held_edits(self) -> None:
        """Before anything reads the shards. Every rank calls this."""
        for holding in reversed(self._holdings):
            self._take_edits(*holding)

    def require_none_held(self) -> None:
        """Before the shards change, which the held copies would then undo."""
        if self._holdings:
            self.lockstep.refuse(
                "At ZeRO stage 3, step() and load_checkpoint() cannot be called inside GatheredParameters."
            )

    @torch.no_grad()
    def _take_edits(
        self, parameters: list[ShardedParameter], editor: int, edited: list[ShardedParameter]
    ) -> None:
        self.lockstep.meet(f"the edits of the gathered {parameters[0].entry.name}")
        held = [each.held for each in parameters if each.held is not None]
        self._exchange.world.broadcast(held, editor)
        differs = [
            not torch.equal(
                whole.view(-1)[each.start :][: len(each.values)].to(each.values.device), each.values
            )
            for each, whole in zip(parameters, held, strict=True)
        ]
        for each, whole, is_edited in zip(parameters, held, self._exchange.world.max(differs), strict=True):
            if is_edited:
                self.write(each, each.sharded, False, whole)
                self.note_change(each, is_gradient=False)
                edited.append(each)

    def sharded_gradient(self, parameter: ShardedParameter) -> Tensor | None:
        with torch._C.DisableTorchFunctionSubclass():
            if parameter.sharded.grad is None and parameter.gathered.grad is not None:
                parameter.sharded.grad = torch.zeros_like(parameter.sharded)
            return parameter.sharded.grad

    def set_gradient(self, parameter: ShardedParameter, whole: Tensor | None) -> None:
        """It counts as this rank's own, and is averaged like any other."""
        with torch._C.DisableTorchFunctionSubclass():
            parameter.sharded.grad = None
        scale = self._loss_scale.value
        parameter.gathered.grad = (
            None if whole is None else (whole.detach().to(self.device) * scale).to(parameter.memory.dtype)
        )
        parameter.used = parameter.arrived = whole is not None
        self.note_change(parameter, is_gradient=True)

    @torch.no_grad()
    def reduce_late_gradients(self, where: str) -> None:
        """Those that reached a parameter after FSDP had reduced its unit. Every rank calls this at `where`."""
        late = [each.gathered.grad is not None for each in self._parameters]
        if not self.lockstep.meet(where, any(late)):
            return
        for each, is_late in zip(self._parameters, self._exchange.world.max(late), strict=True):
            if not is_late:
                continue
            if each.gathered.grad is None:
                each.gathered.grad = torch.zeros_like(each.gathered)
            mean, total = (
                reduce_scatter_whole(each.gathered.grad, self._exchange),
                self.sharded_gradient(each),
            )
            assert total is not None
            local_values(total).add_(mean[: len(each.values)].to(each.values.device))
            each.gathered.grad, each.arrived = None, False

    def _wait_for_all(self, parameter: ShardedParameter, is_gradient: bool) -> str:
        """In a pass the others are sure to meet us. Between passes they may be waiting in the script's own barrier."""
        name = f"{'the gradient of ' if is_gradient else ''}{parameter.entry.name}"
        place = f"parameter/{self.lockstep.messages}"
        if not self.in_pass and not self._exchange.world.all_come_within(PATIENCE_S, place):
            self.lockstep.refuse(
                f"At ZeRO stage 3, using {name} gathers it from all ranks, but the others did not come within "
                f"{PATIENCE_S:g} s. Use it on all ranks at the same point, or read engine.full_state_dict() on all "
                "and use that on one."
            )
        return f"a use of {name}"
