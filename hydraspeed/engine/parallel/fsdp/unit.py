"""A module that FSDP2 gathers as one, and the forms that each of its parameters has."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hydraspeed.accelerator import Wait
from hydraspeed.config.batch import ceil_div
from hydraspeed.engine.model.half_weights import take_edits
from hydraspeed.engine.parallel.fsdp.eager import eager
from hydraspeed.engine.parameters import Entry

Slot = tuple[nn.Module, str]
# With offloading beside a GPU: in how many passes a unit's weights are compared with their shards.
_FIRST_PASSES = 16


@dataclass(eq=False)
class ShardedParameter:
    entry: Entry
    # Several if it is tied.
    slots: list[Slot]
    # The user's object, which the optimizer still holds. It has no values any more.
    original: Tensor
    # The DTensor, which the model holds between passes.
    sharded: Tensor
    # Where this rank's values start in the flattened parameter.
    start: int
    # The whole, which passes use, and a handle on its memory, which exists only while the unit is gathered.
    gathered: Tensor = field(init=False)
    memory: Tensor = field(init=False)
    # This rank's values: in the DTensor, and in the whole.
    values: Tensor = field(init=False)
    gathered_values: Tensor = field(init=False)
    # What `detach()` and `.data` have handed out.
    aliases: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    # A plain copy of the whole, which stands for it while the script holds it gathered.
    held: Tensor | None = None
    # As of the last write-back.
    version: int = 0
    trainable: bool = False
    # Whether a pass has edited it through `.data`, and so may again.
    is_edited_unseen: bool = False
    # Whether this rank has had a gradient for it: in this step, and since its unit was last reduced.
    used: bool = False
    arrived: bool = False

    @property
    def is_gathered(self) -> bool:
        return self.memory.untyped_storage().nbytes() > 0

    @property
    def is_rounded(self) -> bool:
        """Whether the shards are the masters of a half weight."""
        return self.values.dtype != self.memory.dtype

    @property
    def in_model(self) -> Tensor | None:
        module, name = self.slots[0]
        return module._parameters.get(name)

    def set_requires_grad(self, requires_grad: bool) -> None:
        self.trainable = requires_grad
        with torch._C.DisableTorchFunctionSubclass():
            for form in (self.original, self.sharded, self.gathered):
                form.requires_grad_(requires_grad)


@dataclass(eq=False)
class Unit:
    name: str
    # With FSDPModule's methods.
    module: Any
    parameters: list[ShardedParameter]
    # After its forward pass.
    stays_gathered: bool
    # Where its gradients were last reduce-scattered.
    stream: Hashable = None
    # A gather that FSDP has started ahead of need, and not yet used.
    request: "Request | None" = None
    passes: int = 0

    def gather_first(self) -> None:
        """FSDP makes the gathered parameters at its first gather, and keeps the objects from then on."""
        self.module.unshard()
        for each in self.parameters:
            each.gathered = getattr(*each.slots[0])
            each.memory, each.values = each.gathered.data, local_values(each.sharded)
            each.gathered_values = each.memory.view(-1)[each.start : each.start + len(each.values)]
            each.version, each.trainable = each.gathered._version, each.gathered.requires_grad
        self.module.reshard()

    @property
    def is_gathered(self) -> bool:
        return bool(self.parameters) and self.parameters[0].is_gathered

    def gather(self) -> None:
        if not self.is_gathered:
            self.module.unshard()

    @eager
    def expose(self) -> None:
        """For a pass, undo `hide`."""
        if self.is_gathered and self.parameters[0].in_model is not self.parameters[0].gathered:
            self._fill_slots("gathered")

    @eager
    def hide(self) -> None:
        """A unit may stay gathered between passes. The script must still meet only the guarded DTensors."""
        if self.is_gathered and self.parameters[0].in_model is not self.parameters[0].sharded:
            self._fill_slots("sharded")

    @eager
    @torch.no_grad()
    def write_back(self) -> None:
        """Keep what a forward pass has done to the gathered parameters, which FSDP would drop."""
        if not self.is_gathered:
            return
        self.passes += 1
        targets, sources, rounded = [], [], []
        for each in self.parameters:
            gathered = each.gathered
            if gathered.requires_grad != each.trainable:
                each.set_requires_grad(gathered.requires_grad)
            edited, each.version = gathered._version != each.version, gathered._version
            if gathered.data_ptr() != each.memory.data_ptr():
                gathered.data, edited = each.memory.copy_(gathered), True
            if each.held is not None:
                take_edits([each.held], [each.memory]) if each.is_rounded else each.held.copy_(each.memory)
            # An edit through `.data` leaves no trace, so all is copied, unless that would make the host wait.
            is_offloaded = each.values.is_cpu != gathered.is_cpu
            if is_offloaded and not edited and self.passes <= _FIRST_PASSES:
                each.is_edited_unseen |= not torch.equal(each.values.to(gathered), each.gathered_values)
            if edited or each.is_edited_unseen or not is_offloaded:
                if each.is_rounded:
                    rounded.append(each)
                else:
                    targets.append(each.values)
                    sources.append(each.gathered_values)
        if targets:
            torch._foreach_copy_(targets, sources)
        take_edits([each.values for each in rounded], [each.gathered_values for each in rounded])

    def _fill_slots(self, form: str) -> None:
        for each in self.parameters:
            for module, name in each.slots:
                setattr(module, name, getattr(each, form))


class Request(dist.Work):
    """A unit's all-gather, as FSDP waits for it."""

    def __init__(self, unit: Unit, wait: Wait) -> None:
        super().__init__()
        self._unit, self._wait = unit, wait
        unit.request = self

    def wait(self, timeout: Any = None) -> bool:
        self._unit.request = None
        self._wait()
        return True


def local_values(tensor: Tensor) -> Tensor:
    """What this rank holds of a DTensor, flattened."""
    values: Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    return values.detach().view(-1)


def padded_length(shape: torch.Size, ranks: int) -> int:
    """FSDP gives each rank the same number of rows, so the last ranks may have padding."""
    return ceil_div(shape[0], ranks) * shape[1:].numel()
