"""What hydraspeed takes from transformers beyond its public API. Importing this imports neither it nor torch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn


class Route(NamedTuple):
    """The way from a key in a model's files to one of its weights."""

    # The first weight that comes of it.
    name: str
    # The key as its converter sees it, and the converter's pattern that it matches. None if it needs none.
    renamed: str
    pattern: str | None


class LoadingRules:
    """Those by which from_pretrained renames and converts a model's tensors, for one weight at a time."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules: list[Any] = get_model_conversion_mapping(model)
        self._model, self._rename, self.order = model, loading.rename_source_key, loading.dot_natural_key
        self._renamings: list[Any] = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def route(self, key: str, state_dict: dict[str, Tensor]) -> Route:
        renamed, prefix = self._renamed(key), self._model.base_model_prefix
        name, pattern = self._rename(renamed, [], self._converters, prefix, state_dict)
        return Route(name, renamed, pattern)

    def before_renaming(self, name: str) -> str:
        """A key that is loaded as this name. Mostly itself, but a rule may match its own result."""
        if self._renamed(name) == name:
            return name
        earlier = self._rename(name, [each.reverse_transform() for each in self._renamings[::-1]], [])[0]
        return earlier if self._renamed(earlier) == name else name

    def converter_of(self, pattern: str) -> Any:
        return self._by_pattern[pattern]

    def convert(self, converter: Any, parts: Iterable[tuple[str, Route, Tensor]]) -> dict[str, Tensor]:
        """From the files' tensors, by their keys, to the weights that they make together."""
        converter = copy.deepcopy(converter)
        for key, route, tensor in parts:
            converter.add_tensor(route.name, key, route.pattern, tensor)
        return self._converted(converter, route.name)

    def convert_back(
        self, converter: Any, first: str, weights: Iterable[tuple[str, Tensor]]
    ) -> dict[str, Tensor]:
        """The keys that come out may lack a prefix of those in the files."""
        converter = converter.reverse_transform()
        for name, tensor in weights:
            target, pattern = converter.rename_source_key(name)
            converter.add_tensor(target, name, pattern, tensor)
        return self._converted(converter, converter.rename_source_key(first)[0])

    def _renamed(self, key: str) -> str:
        return self._rename(key, self._renamings, [])[0]

    def _converted(self, converter: Any, name: str) -> dict[str, Tensor]:
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def in_saved_form(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, weights))


def read_pickled_weights(path: Path) -> dict[str, Tensor]:
    """Mapped where that can be done, and without running any code of the file's."""
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(path)


def from_config(model_class: Any, config: Any) -> Any:
    """Unlike the constructor, this heeds the config's type, as the auto classes do."""
    return model_class._from_config(config)


def init_weights(model: Any, module: nn.Module) -> None:
    """Of this one module, by the rules of the model that it is in."""
    model._init_weights(module)


def came_from_pretrained(module: nn.Module) -> bool:
    return "_weight_conversions" in vars(module)


def layers_to_quantize(model: Any) -> dict[str, Any]:
    """Those that from_pretrained gives to bitsandbytes, by their names."""
    from torch import nn
    from transformers import Conv1D
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    spared = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return {
        name: each
        for name, each in model.named_modules()
        if (isinstance(each, Conv1D) or type(each) is nn.Linear) and should_convert_module(name, spared)
    }


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def set_attention(model: Any, name: str) -> None:
    """Not set_attn_implementation(), which reads the model's source and may keep the old one with a warning."""
    model.config._attn_implementation = name


def window_of_mask(options: Mapping[str, Any]) -> int | None:
    """From the keywords that a function of AttentionMaskInterface gets. Raises for any other pattern."""
    if options.get("use_vmap"):
        raise NotImplementedError("the model has an attention pattern of its own")
    return options.get("local_size")


def encodes_by_its_backend_alone(tokenizer: Any) -> bool:
    from transformers import TokenizersBackend

    return getattr(type(tokenizer), "_encode_plus", None) is TokenizersBackend._encode_plus
