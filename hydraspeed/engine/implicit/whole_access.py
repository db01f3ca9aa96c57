"""Reads and writes the whole of a sharded weight or gradient, for code that runs outside its block's passes."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hydraspeed.engine.optim.scaling import LossScale
from hydraspeed.engine.parallel.fsdp.collectives import all_gather_whole
from hydraspeed.engine.parallel.fsdp.strategy import FullySharded
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter
from hydraspeed.engine.parallel.replicas import average_replicas
from hydraspeed.private.torch import local_values

# How long a rank waits for the others, when a script uses a parameter between passes.
PATIENCE_S = 15.0


class WholeAccess:
    def __init__(self, fsdp: FullySharded, loss_scale: LossScale) -> None:
        self.fsdp, self._exchange, self._loss_scale = fsdp, fsdp.exchange, loss_scale
        self.lockstep, self.device = fsdp.lockstep, fsdp.exchange.device
        self.has_replicas = fsdp.exchange.replicas is not None
        self._units = {parameter: unit for unit in fsdp.units for parameter in unit.parameters}
        # A plain copy of the whole, which stands for a parameter while the script holds it gathered.
        self.held: dict[ShardedParameter, Tensor] = {}
        # What `detach()` and `.data` have handed out.
        self.aliases: defaultdict[ShardedParameter, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)
        # Changes to a parameter's weight or gradient, and under None to those of all parameters.
        self._changes: Counter[tuple[ShardedParameter | None, bool]] = Counter()
        # For each `holding` that is open: its parameters, its editor, and those found edited so far.
        self._holdings: list[tuple[list[ShardedParameter], int, list[ShardedParameter]]] = []

    @property
    def in_pass(self) -> bool:
        return self.fsdp.passes.in_pass

    def version(self, parameter: ShardedParameter, is_gradient: bool) -> int:
        return self._changes[parameter, is_gradient] + self._changes[None, is_gradient]

    def note_change(self, parameter: ShardedParameter | None, is_gradient: bool) -> None:
        self._changes[parameter, is_gradient] += 1

    # An inference tensor would have no version, by which edits are found.
    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, parameter: ShardedParameter, dtensor: Tensor, is_gradient: bool) -> Tensor:
        """The whole of one of the parameter's DTensors, as a copy. A gradient comes without the loss scale."""
        if dtensor is parameter.sharded and parameter in self.held:
            return self.held[parameter].clone()
        if dtensor is parameter.sharded and parameter.is_gathered and not parameter.is_rounded:
            return parameter.memory.clone()
        where = self._wait_for_all(parameter, is_gradient)
        if is_gradient and not self.in_pass:
            self.fsdp.reduce_late_gradients(where)
        else:
            self.lockstep.meet(where)
        self.fsdp.wait_for_fsdp()
        if is_gradient and len(parameter.values):
            average_replicas([local_values(dtensor)], self._exchange)
        # Detached, since autograd forbids edits of a view that was made under no_grad.
        whole = all_gather_whole(dtensor, self._exchange).detach()
        return whole.div_(self._loss_scale.value) if is_gradient else whole

    def meet_for(self, parameter: ShardedParameter, is_gradient: bool) -> None:
        """Before a DTensor's own collective, in which a rank that came alone would hang."""
        self.lockstep.meet(self._wait_for_all(parameter, is_gradient))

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
        self.fsdp.make_fsdp_wait()

    @contextmanager
    def holding(
        self, parameters: Sequence[ShardedParameter], editor: int
    ) -> Iterator[list[ShardedParameter]]:
        """Inside, using them is no collective, and the editor's edits count. Afterwards the list has the edited.

        Every rank calls this.
        """
        own = [each for each in dict.fromkeys(parameters) if each not in self.held]
        # Until the outer one ends, each rank has its own copy.
        outer = [each for each in dict.fromkeys(parameters) if each in self.held]
        names = zlib.crc32(repr([each.entry.name for each in parameters]).encode())
        self.lockstep.meet(
            f"a gathering of {parameters[0].entry.name} and others ({names:x}) for rank {editor}"
        )
        edited: list[ShardedParameter] = []
        self._holdings.append(([*own, *outer], editor, edited))
        try:
            with torch.inference_mode(False), torch.no_grad():
                for each in own:
                    self.held[each] = self.fsdp.read(each.entry).clone()
            yield edited
            self._sync_edits(*self._holdings[-1])
        finally:
            self._holdings.pop()
            for each in own:
                self.held.pop(each, None)

    def sync_held_edits(self) -> None:
        """Before anything reads the shards. Every rank calls this."""
        for holding in reversed(self._holdings):
            self._sync_edits(*holding)

    def require_none_held(self) -> None:
        """Before the shards change, which the held copies would then undo."""
        if self._holdings:
            self.lockstep.refuse(
                "At ZeRO stage 3, step() and load_checkpoint() cannot be called inside GatheredParameters."
            )

    @torch.no_grad()
    def _sync_edits(
        self, parameters: list[ShardedParameter], editor: int, edited: list[ShardedParameter]
    ) -> None:
        self.lockstep.meet(f"the edits of the gathered {parameters[0].entry.name}")
        held = [self.held[each] for each in parameters]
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

    def set_gradient(self, parameter: ShardedParameter, whole: Tensor | None) -> None:
        if whole is not None:
            whole = (whole.detach().to(self.device) * self._loss_scale.value).to(parameter.memory.dtype)
        parameter.set_gradient(whole)
        self.note_change(parameter, is_gradient=True)

    def _wait_for_all(self, parameter: ShardedParameter, is_gradient: bool) -> str:
        """In a pass the others are sure to meet us. Between passes they may be waiting in the script's own barrier."""
        name = f"{'the gradient of ' if is_gradient else ''}{parameter.entry.name}"
        place = f"parameter/{self.lockstep.messages}"
        if not self.in_pass and not self._exchange.world.all_arrive_within(PATIENCE_S, place):
            self.lockstep.refuse(
                f"At ZeRO stage 3, using {name} gathers it from all ranks, but the others did not come within "
                f"{PATIENCE_S:g} s. Use it on all ranks at the same point, or read engine.full_state_dict() on all "
                "and use that on one."
            )
        return f"a use of {name}"
