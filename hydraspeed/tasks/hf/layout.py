"""Which tensors of a model's files make which of its weights, by transformers' own rules, in both directions.

`from_pretrained` and `save_pretrained` apply those rules to a whole model. Here, they act on one weight at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hydraspeed.private.transformers import LoadingRules, Route, in_saved_form
from hydraspeed.tasks.tensor_files import LazyTensor

Weights = Mapping[str, LazyTensor]


@dataclass(eq=False)
class _Conversion:
    """Such as the stacking of one layer's experts."""

    converter: Any
    # By their keys in the files.
    sources: dict[str, Route] = field(default_factory=dict)


class Layout:
    def __init__(self, model: Any, stored: Weights) -> None:
        self.stored = stored
        self._rules = rules = LoadingRules(model)
        self._tensors = tensors = model.state_dict()
        # For each key that the model reads, the name of the first weight that comes of it.
        self.names: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._keys: defaultdict[str, list[str]] = defaultdict(list)
        for key in sorted(stored, key=rules.order):
            name, _, pattern = route = rules.route(key, tensors)
            if name not in tensors and key in tensors:
                name, pattern = key, None
            if name not in tensors:
                continue
            self.names[key] = name
            if pattern is None:
                self._keys[name].append(key)
            else:
                conversion = self._conversions.setdefault(name, _Conversion(rules.converter_of(pattern)))
                conversion.sources[key] = route

    def unconverted(self, name: str) -> LazyTensor | None:
        """In the type that it has in the files."""
        return self.stored[self._keys[name][0]] if name in self._keys else None

    @cached_property
    def weights(self) -> dict[str, LazyTensor]:
        """By the model's names, and in its types. Of tied weights, those that the files have."""
        found = {name: self.stored[keys[0]] for name, keys in self._keys.items()}
        for name, shapes in self._made.items():
            read = partial(self._forward, name, lambda each: each.read().float())
            found |= _lazy_parts(shapes, read)
        return {
            name: LazyTensor(each.shape, dtype := self._tensors[name].dtype, partial(_as_type, each, dtype))
            for name, each in found.items()
            if name in self._tensors
        }

    def stored_form(self, weights: Weights) -> dict[str, LazyTensor]:
        """The files' tensors, with these weights in place of their own. What the model does not read stays."""
        replaced = {key: weights[name] for name, keys in self._keys.items() for key in keys}
        # One for all, so that a conversion runs once for its many parts, and only its results are in memory.
        convert = lru_cache(1)(lambda name: self._backward(name, lambda each: weights[each].read().float()))
        for name, conversion in self._conversions.items():
            shapes = {key: self.stored[key].shape for key in conversion.sources}
            replaced |= _lazy_parts(shapes, partial(convert, name))
        return replaced | {key: each for key, each in self.stored.items() if key not in replaced}

    def irreversible(self) -> str | None:
        """A weight that `stored_form` could not write. Each kind of conversion is tried once, without values."""
        for name in {id(each.converter): name for name, each in self._conversions.items()}.values():
            try:
                back = self._backward(name, lambda each: self._tensors[each].to("meta"))
            except (NotImplementedError, ValueError, LookupError, RuntimeError):
                return name
            if any(each.shape != self.stored[key].shape for key, each in back.items()):
                return name
        return None

    @cached_property
    def _made(self) -> dict[str, dict[str, torch.Size]]:
        """The weights that come of each conversion."""
        return {
            first: {name: each.shape for name, each in self._forward(first, _empty).items()}
            for first in self._conversions
        }

    def _forward(self, name: str, read: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        conversion = self._conversions[name]
        parts = ((key, route, read(self.stored[key])) for key, route in conversion.sources.items())
        return self._rules.convert(conversion.converter, parts)

    def _backward(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        conversion, order = self._conversions[first], self._rules.order
        weights = ((name, read(name)) for name in self._made[first])
        parts = self._rules.convert_back(conversion.converter, first, weights)
        # The names may differ by a prefix, which leaves their order as it is.
        keys = sorted(conversion.sources, key=lambda key: order(conversion.sources[key].renamed))
        return {key: parts[name] for key, name in zip(keys, sorted(parts, key=order), strict=True)}


def as_saved(model: Any) -> dict[str, LazyTensor]:
    """The tensors that `save_pretrained` would write."""
    tensors = model.state_dict(keep_vars=True)
    untied = {names[0]: tensors[names[0]].detach() for names in tied_names(model)}
    return {key: LazyTensor.of(each) for key, each in in_saved_form(model, untied).items()}


def tied_names(model: Any) -> list[list[str]]:
    """For each tensor, all its names."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return list(names.values())


def are_equal(tensors: list[LazyTensor]) -> bool:
    first, *others = tensors
    return all(each is first or torch.equal(each.read(), first.read()) for each in others)


def _empty(like: LazyTensor) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device="meta")


def _as_type(tensor: LazyTensor, dtype: torch.dtype) -> Tensor:
    return tensor.read().to(dtype)


def _lazy_parts(
    shapes: dict[str, torch.Size], read: Callable[[], dict[str, Tensor]]
) -> dict[str, LazyTensor]:
    def part(name: str) -> Tensor:
        return read()[name]

    return {name: LazyTensor(shape, torch.float32, partial(part, name)) for name, shape in shapes.items()}
