"""Which tensors of a model's files make which of its weights, by transformers' own rules, in both directions.

`from_pretrained` and `save_pretrained` apply those rules to a whole model. Here, they act on one weight at a time.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hydraspeed.tasks.tensor_files import LazyTensor

Weights = Mapping[str, LazyTensor]


@dataclass(eq=False)
class _Conversion:
    """Such as the stacking of one layer's experts."""

    converter: Any
    # By each key in the files: what it is renamed to before the converter sees it, and the pattern that it matches.
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)


class Layout:
    def __init__(self, model: Any, stored: Weights) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self.stored, self._order = model, stored, loading.dot_natural_key
        self._tensors = tensors = model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        # For each key that the model reads, the name of the first weight that comes of it.
        self.names: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._keys: defaultdict[str, list[str]] = defaultdict(list)
        for key in sorted(stored, key=self._order):
            renamed, _ = loading.rename_source_key(key, renamings, [])
            name, pattern = loading.rename_source_key(
                renamed, [], converters, model.base_model_prefix, tensors
            )
            if name not in tensors and key in tensors:
                name, pattern = key, None
            if name not in tensors:
                continue
            self.names[key] = name
            if pattern is None:
                self._keys[name].append(key)
            else:
                conversion = self._conversions.setdefault(name, _Conversion(by_pattern[pattern]))
                conversion.sources[key] = (renamed, pattern)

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
        converter = copy.deepcopy(conversion.converter)
        for key, (_, pattern) in conversion.sources.items():
            converter.add_tensor(name, key, pattern, read(self.stored[key]))
        return self._converted(converter, name)

    def _backward(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        conversion = self._conversions[first]
        converter = conversion.converter.reverse_transform()
        for name in self._made[first]:
            target, pattern = converter.rename_source_key(name)
            converter.add_tensor(target, name, pattern, read(name))
        parts = self._converted(converter, converter.rename_source_key(first)[0])
        # The names may differ by a prefix, which leaves their order as it is.
        keys = sorted(conversion.sources, key=lambda key: self._order(conversion.sources[key][0]))
        return {key: parts[name] for key, name in zip(keys, sorted(parts, key=self._order), strict=True)}

    def _converted(self, converter: Any, name: str) -> dict[str, Tensor]:
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def as_saved(model: Any) -> dict[str, LazyTensor]:
    """The tensors that `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    tensors = model.state_dict(keep_vars=True)
    untied = {names[0]: tensors[names[0]].detach() for names in tied_names(model)}
    return {key: LazyTensor.of(each) for key, each in revert_weight_conversion(model, untied).items()}


def before_renaming(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each name, a key that is loaded as that. Mostly itself, but a rule may match its own result."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules: list[Any] = [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
    ]
    keys = {name: name for name in names}
    for name in [each for each in keys if rename_source_key(each, rules, [])[0] != each]:
        earlier = rename_source_key(name, [each.reverse_transform() for each in rules[::-1]], [])[0]
        if rename_source_key(earlier, rules, [])[0] == name:
            keys[name] = earlier
    return keys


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
