"""One table of all that is trained: each parameter's name, this rank's shards of it, and its masters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


@dataclass(eq=False)
class Shard:
    """A range of a flattened parameter. Only this rank gets its mean gradient."""

    start: int
    # The values that the next forward pass gets them from, unrounded.
    weight: Tensor
    grad: Tensor | None = None


class Master(NamedTuple):
    """What the optimizer updates in a parameter's stead."""

    tensor: Tensor
    # In the flattened parameter. None if the tensor is the whole of it, in its shape.
    start: int | None


@dataclass(eq=False)
class Entry:
    name: str
    # What the model holds between passes: the user's own object, or at stage 3 a DTensor.
    parameter: Tensor
    # What the user has set on the original object.
    attributes: dict[str, Any]
    # None while every rank gets the whole gradient.
    shards: list[Shard] | None = None
    masters: list[Master] = field(default_factory=list)
    # Whether any rank has had a gradient for it, once the step is reduced.
    used: bool = False
    # How many parameters were read before it, after the last update.
    first_use: int = 0

    @property
    def is_outside(self) -> bool:
        """Whether only the optimizer holds it, as it may a learnt temperature."""
        return self.name.startswith("(outside")

    @property
    def is_dtensor(self) -> bool:
        return isinstance(self.parameter, DTensor)

    @property
    def has_half_weight(self) -> bool:
        """Below stage 3: whether the parameter is only the rounding of its shards, or of its whole master."""
        return not self.is_dtensor and self.parameter.element_size() == 2 and self.has_masters

    @property
    def has_masters(self) -> bool:
        """Whether the optimizer updates anything else than the parameter itself."""
        return self.shards is not None or self.masters[0].tensor is not self.parameter

    @property
    def has_whole_master(self) -> bool:
        """Whether it is the rounding of a master that every rank has."""
        is_whole = self.shards is None and self.has_half_weight
        return is_whole and self.parameter.shape == self.masters[0].tensor.shape

    @property
    def is_trained(self) -> bool:
        # It may have been frozen again since its backward pass, as when adapters take turns.
        return self.parameter.requires_grad or self.parameter.grad is not None

    def set_unrounded(self, whole: Tensor) -> None:
        """This rank's shards, or its master, take their values from the whole."""
        flat = whole.detach().reshape(-1)
        for shard in self.shards or ():
            shard.weight.copy_(flat[shard.start : shard.start + len(shard.weight)])
        if self.shards is None:
            self.masters[0].tensor.data.copy_(whole.detach())


# A parameter or a shard: either has its reduced gradient in `.grad`.
GradientHolder = Tensor | Shard


class ParameterTable:
    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self.model = model
        self.optimizer = optimizer
        self._entries: list[Entry] = []
        self._by_tensor: dict[Tensor, Entry] = {}
        self._add(list(dict.fromkeys(chain(model.parameters(), parameters_of(optimizer)))))

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __getitem__(self, tensor: Tensor) -> Entry:
        return self._by_tensor[tensor]

    def get(self, tensor: Tensor) -> Entry | None:
        return self._by_tensor.get(tensor)

    def add_new(self) -> list[Entry]:
        """Enter what has been added to the optimizer since the last call."""
        new = [each for each in parameters_of(self.optimizer) if each not in self._by_tensor]
        return self._add(new) if new else []

    def replace(self, entry: Entry, parameter: Tensor) -> None:
        """The old object still leads to the entry, since the optimizer holds that one."""
        entry.parameter = parameter
        self._by_tensor[parameter] = entry

    def replicated(self) -> list[GradientHolder]:
        return [entry.parameter for entry in self._entries if entry.shards is None]

    def shards(self) -> list[GradientHolder]:
        return [shard for entry in self._entries for shard in entry.shards or ()]

    def outside(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.is_outside]

    def _add(self, parameters: list[Tensor]) -> list[Entry]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        for parameter in parameters:
            name = names.get(parameter) or f"(outside {len(self.outside())})"
            self._by_tensor[parameter] = entry = Entry(
                name, parameter, dict(vars(parameter)), masters=[Master(parameter, None)]
            )
            self._entries.append(entry)
        return [self._by_tensor[parameter] for parameter in parameters]


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]] if optimizer else []
