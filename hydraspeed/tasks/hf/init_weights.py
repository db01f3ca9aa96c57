"""`task.from_scratch`: transformers' own first weights, drawn for one block at a time."""

import zlib
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.private.transformers import init_weights
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.tensor_files import READ_VALUES


def fresh_model(pretrained: Pretrained, seed: int, deferred: bool) -> Any:
    """Each block has a seed of its own, so the weights are the same in whatever order they are asked for."""
    model, weights = pretrained.skeleton(), _FreshWeights(pretrained, seed)
    for name, parameter in model.named_parameters():
        if deferred:
            setattr(parameter, READ_VALUES, partial(weights.take, name))
        else:
            torch.utils.swap_tensors(parameter, nn.Parameter(weights.take(name), parameter.requires_grad))
    return model


class _FreshWeights:
    def __init__(self, pretrained: Pretrained, seed: int) -> None:
        self._pretrained, self._seed = pretrained, seed
        self._drawn: dict[str, Tensor] = {}

    @cached_property
    def _twin(self) -> Any:
        """The model itself is being sharded meanwhile."""
        return self._pretrained.skeleton()

    def take(self, name: str) -> Tensor:
        if name not in self._drawn:
            self._draw(name)
        values = self._drawn.pop(name)
        if values.isnan().any():
            raise ConfigError(f"task.from_scratch: transformers gives {name} no first values.")
        return values

    @torch.no_grad()
    def _draw(self, name: str) -> None:
        """With the rest of its block, since a layer's parent may scale it, as GPT-2's do by their depth."""
        path = name.split(".")[:-1]
        block = next((number + 1 for number, each in enumerate(path) if each.isdecimal()), None)
        prefix = ".".join(path[:block])
        unit = self._twin.get_submodule(prefix)
        modules = list(unit.named_modules(prefix=prefix)) if block else [(prefix, unit)]
        before = [dict(module._parameters) for _, module in modules]
        for _, module in modules:
            for key, each in module.named_parameters(recurse=False):
                module._parameters[key] = nn.Parameter(torch.full(each.shape, torch.nan, device="cpu"))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(prefix.encode(), self._seed))
            for owner, module in reversed(modules):  # Children before their parents.
                init_weights(self._model_around(owner), module)
        for (owner, module), parameters in zip(modules, before, strict=True):
            self._drawn |= {key: each.data for key, each in module.named_parameters(owner, recurse=False)}
            module._parameters.update(parameters)

    def _model_around(self, path: str) -> Any:
        """A part such as a vision tower has rules of its own."""
        while not hasattr(part := self._twin.get_submodule(path), "initialize_weights"):
            path = path.rpartition(".")[0]
        return part
