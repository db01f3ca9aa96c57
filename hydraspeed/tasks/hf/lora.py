"""`task.lora`: low-rank adapters (Hu et al., 2021), which peft puts into the model."""

import importlib.util
import math
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError, suggest
from hydraspeed.private.peft import (
    AdaptedWeight,
    adapted_weights,
    lora_factors,
    plain_name,
    saved_name,
    start_token_rows,
)
from hydraspeed.private.transformers import LoadingRules
from hydraspeed.tasks.hf.layout import Weights
from hydraspeed.tasks.hf.lora_targets import (
    choose,
    linear_layers,
    short_names,
    stacked_experts,
    stored_table,
    token_tables,
)
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.hf.quantize import as_quantized
from hydraspeed.tasks.tensor_files import LazyTensor

_KEYS = ("rank", "alpha", "targets")
# The start of the name of the buffer that tells a checkpoint which tokens' rows it has.
_TOKENS = "trained_tokens_"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    # The ends of layers' names. None: all that can take an adapter, but the head.
    targets: list[str] | None
    # As in runs of earlier releases: any linear layer, and what peft makes of its name.
    by_name_alone: bool = False

    def layers(self, model: Any) -> list[str]:
        if not self.by_name_alone:
            return choose(model, self.targets)
        linear = linear_layers(model)
        if self.targets is None:
            return [name for name, each in linear.items() if each is not model.get_output_embeddings()]
        return [name for name in linear if any(f".{name}".endswith(f".{each}") for each in self.targets)]

    def config(self, models: list[Any], layers: list[str], tokens: Sequence[int]) -> Any:
        """peft's, for models that have no adapters yet."""
        import peft

        linear = {name: each for model in models for name, each in linear_layers(model).items()}
        names = [name for model in models for name, _ in model.named_modules()]
        parameters = [name for model in models for name, _ in model.named_parameters()]
        # A head with an adapter can tell its rows apart by that.
        tables = {name for model in models for name in token_tables(model)} - {*layers}
        modules, stacks = (
            [each for each in layers if each in linear],
            [each for each in layers if each not in linear],
        )
        # peft takes a bare down_proj to mean the stacked experts too.
        short = short_names(modules, names, 2 if stacked_experts(models[0]) and not self.by_name_alone else 1)
        if self.by_name_alone and any("." in each for each in short):
            short = sorted(modules)
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            target_modules=short,
            target_parameters=short_names(stacks, parameters, 2) or None,
            trainable_token_indices=(
                {name: list(tokens) for name in short_names(tables, names)} if tokens else None
            ),
            fan_in_fan_out=not stacks and not any(isinstance(linear[name], nn.Linear) for name in modules),
        )

    def inject(self, model: Any, tokens: Sequence[int]) -> None:
        """In place, so that the model keeps its class. All else is frozen."""
        import peft

        config = self.config([model], self.layers(model), tokens)
        # peft warns of what the config has provided for: tied embeddings, Conv1D layers and stacked experts.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                peft.inject_adapter_in_model(config, model)
            except ValueError as error:
                raise ConfigError(f"task.lora.targets: peft cannot adapt these layers: {error}") from None
        if tokens:
            # Their checksum is in the name, so that rows are never resumed as those of other tokens.
            model.register_buffer(
                f"{_TOKENS}{zlib.crc32(repr(list(tokens)).encode()):08x}", torch.tensor(tokens)
            )

    def add_to(self, model: Any, pretrained: Pretrained, tokens: Sequence[int], seed: int) -> None:
        """With peft's own first values, which it loses where the base is on the meta device."""
        names = {*token_tables(model)} - {*self.layers(model)} if tokens else set()
        tables = {name: stored_table(pretrained, model, name) for name in names}
        self.inject(model, tokens)
        if model.config.model_type == "reformer":
            # Its reversible layers get gradients only by way of their input.
            model.enable_input_require_grads()
        generator = torch.Generator().manual_seed(seed)
        for factor, is_first in lora_factors(model):
            values = torch.zeros(factor.weight.shape, device="cpu")
            if is_first:
                nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator)
            factor.weight = nn.Parameter(values)
        for name, table in tables.items():
            if table is not None:
                start_token_rows(model.get_submodule(name), table[list(tokens)].float())


class Adapter:
    """A trained one, in a skeleton of its model. peft's own layers say how it acts, and every tensor has a use."""

    def __init__(self, lora: Lora, pretrained: Pretrained, trained: Weights) -> None:
        self._lora, self._pretrained, self._trained = lora, pretrained, trained
        self._plain, self._model = pretrained.skeleton(), pretrained.skeleton()
        self._tokens = [
            token
            for name, each in trained.items()
            if name.startswith(_TOKENS)
            for token in each.read().tolist()
        ]
        lora.inject(self._model, self._tokens)
        tensors = self._model.state_dict(keep_vars=True)
        self._own = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        if misfits := (self._own.keys() - trained.keys()) | {
            name for name, each in trained.items() if name not in tensors or tensors[name].shape != each.shape
        }:
            raise ConfigError(
                f"The checkpoint and the adapters that task.lora gives this model differ in {min(misfits)}. "
                "Export with the versions of transformers and peft that the run had."
            )
        # Buffers, and weights that a subclass of the task has kept or trained too.
        self._others = {
            plain_name(name): each
            for name, each in trained.items()
            if not tensors[name].requires_grad and not name.startswith(_TOKENS)
        }

    def config_for(self, published: Any, layers: Mapping[str, str]) -> Any:
        """`layers` has the names that the causal model's have in `published`, where they differ."""
        chosen = {each for name in self._lora.layers(self._plain) for each in (name, _renamed(name, layers))}
        return self._lora.config([self._plain, published], sorted(chosen), self._tokens)

    def tensors(self, layers: Mapping[str, str]) -> dict[str, LazyTensor]:
        """As peft saves them."""
        if others := sorted(self._others.keys() & dict(self._plain.named_parameters())):
            base = self._pretrained.weights(self._plain)
            for name in others:
                if not torch.equal(own := self._others[name].read(), base[name].read().to(own.dtype)):
                    raise ConfigError(
                        f"This run has trained {name} too, which an adapter cannot hold. Add --merge."
                    )
        # peft renames an adapter's tensors as transformers does a model's.
        key_for = LoadingRules(self._plain).before_renaming
        return {key_for(saved_name(_renamed(name, layers))): self._trained[name] for name in self._own}

    def merged(self, is_quantized: bool) -> dict[str, LazyTensor]:
        """All the model's weights."""
        weights = self._pretrained.weights(self._plain)
        weights = (as_quantized(self._plain, weights) if is_quantized else weights) | self._others
        owners = Counter(
            each for module in self._plain.modules() for each in module.parameters(recurse=False)
        )
        for adapted in adapted_weights(self._model):
            name, base = adapted.name, weights[adapted.name]
            if owners[self._plain.get_parameter(name)] > 1 and not adapted.is_token_table:
                raise ConfigError(f"--merge: {name} is tied to another weight. Export the adapter alone.")
            weights[name] = LazyTensor(base.shape, torch.float32, partial(self._merge, adapted, base))
        return weights

    def _merge(self, adapted: AdaptedWeight, base: LazyTensor) -> Tensor:
        """The layer has values only for this moment."""
        own = {*adapted.layer.parameters()}
        for name, parameter in self._own.items():
            if parameter in own:
                torch.utils.swap_tensors(parameter, nn.Parameter(self._trained[name].read().float()))
        return adapted.merged(base.read().to(torch.float32, copy=True))


def _renamed(name: str, layers: Mapping[str, str]) -> str:
    layer = name
    while layer and layer not in layers:
        layer = layer.rpartition(".")[0]
    return layers[layer] + name.removeprefix(layer) if layer else name


def lora_of(node: Any, by_name_alone: bool = False) -> Lora | None:
    if node is None:
        return None
    if not isinstance(node, dict):
        raise ConfigError(f"task.lora: must be a group of keys, as in task.lora.rank=8, not {node!r}.")
    if unknown := next((key for key in node if key not in _KEYS), None):
        raise ConfigError(f"task.lora.{unknown}: no such key. {suggest(str(unknown), _KEYS)}")
    rank, alpha, targets = map(node.get, _KEYS)
    if rank is None:
        if idle := next((key for key in _KEYS if node.get(key) is not None), None):
            raise ConfigError(f"task.lora.{idle} has no effect without task.lora.rank.")
        return None
    if type(rank) is not int or not 0 < rank <= 4096:
        raise ConfigError(f"task.lora.rank: must be a whole number from 1 to 4096, or null, not {rank!r}.")
    if alpha is not None and (type(alpha) not in (int, float) or not 0 < alpha < math.inf):
        raise ConfigError(f"task.lora.alpha: must be a number above 0, not {alpha!r}.")
    targets = None if targets == "all-linear" else [targets] if isinstance(targets, str) else targets
    if targets is not None and not (
        isinstance(targets, list) and targets and all(isinstance(each, str) for each in targets)
    ):
        raise ConfigError(
            f"task.lora.targets: must be a list of names, such as [q_proj,v_proj], not {targets!r}."
        )
    if importlib.util.find_spec("peft") is None:
        raise ConfigError("task.lora needs peft. Install it with: pip install 'hydraspeed[hf]'")
    return Lora(rank, alpha or 2 * rank, targets, by_name_alone)
