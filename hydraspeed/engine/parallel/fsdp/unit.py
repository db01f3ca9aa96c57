"""A module that FSDP2 gathers as one, and the forms that each of its parameters has."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hydraspeed.accelerator import Wait
from hydraspeed.config.batch import ceil_div
from hydraspeed.engine.parameters import Entry
from hydraspeed.private.torch import local_values, without_subclasses

Slot = tuple[nn.Module, str]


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
    # Whether it requires a gradient, in all three forms.
    trainable: bool = False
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
        with without_subclasses():
            for form in (self.original, self.sharded, self.gathered):
                form.requires_grad_(requires_grad)

    def gradient(self) -> Tensor | None:
        """The DTensor of all that has been reduced. Zeros, if there is only a gradient that has not."""
        with without_subclasses():
            if self.sharded.grad is None and self.gathered.grad is not None:
                self.sharded.grad = torch.zeros_like(self.sharded)
            return self.sharded.grad

    def set_gradient(self, whole: Tensor | None) -> None:
        """It counts as this rank's own, and is averaged like any other."""
        with without_subclasses():
            self.sharded.grad = None
        self.gathered.grad, self.used, self.arrived = whole, whole is not None, whole is not None


@dataclass(eq=False)
class Unit:
    name: str
    # With FSDPModule's methods.
    module: Any
    parameters: list[ShardedParameter]
    # After its forward pass.
    stays_gathered: bool
    # Whether its shards lie in host memory, beside a GPU.
    is_offloaded: bool
    # A gather that FSDP has started ahead of need, and not yet used.
    request: "Request | None" = None

    def gather_first(self) -> None:
        """FSDP makes the gathered parameters at its first gather, and keeps the objects from then on."""
        self.module.unshard()
        for each in self.parameters:
            each.gathered = getattr(*each.slots[0])
            each.memory, each.values = each.gathered.data, local_values(each.sharded)
            each.gathered_values = each.memory.view(-1)[each.start : each.start + len(each.values)]
            each.trainable = each.gathered.requires_grad
        self.module.reshard()

    @property
    def is_gathered(self) -> bool:
        return bool(self.parameters) and self.parameters[0].is_gathered

    def gather(self) -> None:
        if not self.is_gathered:
            with without_subclasses():  # FSDP checks where the shards really lie.
                self.module.unshard()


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


def padded_length(shape: torch.Size, ranks: int) -> int:
    """FSDP gives each rank the same number of rows, so the last ranks may have padding."""
    return ceil_div(shape[0], ranks) * shape[1:].numel()
