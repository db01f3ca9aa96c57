"""Writes a folder that transformers loads, or an adapter that peft does, one tensor at a time."""

import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import ChatFormat
from hydraspeed.tasks.hf.lora import Lora
from hydraspeed.tasks.hf.pretrained import Pretrained, is_converted
from hydraspeed.tasks.tensor_files import LazyTensor, write_safetensors

Weights = Mapping[str, LazyTensor]
WHOLE, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def export_adapter(pretrained: Pretrained, lora: Lora, trained: Weights, out: Path) -> Path:
    config, base = lora.config(pretrained.skeleton()), Path(pretrained.name)
    config.base_model_name_or_path = str(base.absolute()) if base.is_dir() else pretrained.name
    config.inference_mode = True
    adapters = {
        f"base_model.model.{name.replace('.default.', '.')}": each
        for name, each in trained.items()
        if ".lora_" in name
    }
    write_safetensors(out / ADAPTER, adapters)
    config.save_pretrained(str(out))
    return out / ADAPTER


def export_model(pretrained: Pretrained, lora: Lora | None, trained: Weights, out: Path) -> Path:
    """With `lora`, the base with the adapters merged in. In fp32, since half types would round most of them away."""
    model = pretrained.skeleton()
    tensors = model.state_dict(keep_vars=True)
    if lora is not None:
        base = pretrained.stored_weights(model) or _untied(pretrained.load_model())
        weights = {name: _with_adapter(name, each, trained, model, lora) for name, each in base.items()}
    elif {name: each.shape for name, each in trained.items()} != {
        name: each.shape for name, each in tensors.items()
    }:
        raise ConfigError(f"task.model: {pretrained.name} is no longer the model that this run began with.")
    else:
        # A tie that the base's files did not keep, the run has not kept either.
        names, uses = _untied_names(model), Counter(map(id, trained.values()))
        weights = {name: each for name, each in trained.items() if name in names or uses[id(each)] == 1}
    if is_converted(model):
        # Through the model, which knows the names that its weights have on disk.
        model.load_state_dict(
            {name: each.read() for name, each in weights.items()}, strict=False, assign=True
        )
        model.tie_weights(missing_keys=tensors.keys() - weights.keys())
        model.save_pretrained(out, max_shard_size=sys.maxsize)
    else:
        write_safetensors(out / WHOLE, weights)
        model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
        model.config.save_pretrained(out)
    return out / WHOLE


def _untied(model: Any) -> dict[str, LazyTensor]:
    tensors = model.state_dict()
    return {
        name: LazyTensor(tensors[name].shape, tensors[name].dtype, tensors[name].detach)
        for name in _untied_names(model)
    }


def _untied_names(model: Any) -> set[str]:
    """Each tensor's first."""
    return set({tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}.values())


def _with_adapter(name: str, base: LazyTensor, trained: Weights, model: Any, lora: Lora) -> LazyTensor:
    layer = name.removesuffix(".weight")
    if f"{layer}.lora_A.default.weight" not in trained:
        return trained.get(name, base)
    # GPT-2's layers keep their weights transposed.
    transposed = not isinstance(model.get_submodule(layer), nn.Linear)
    down, up = (trained[f"{layer}.lora_{side}.default.weight"] for side in "AB")
    return LazyTensor(base.shape, base.dtype, partial(_merged, base, down, up, lora.scale, transposed))


def _merged(base: LazyTensor, down: LazyTensor, up: LazyTensor, scale: float, transposed: bool) -> Tensor:
    change = up.read() @ down.read() * scale
    return base.read() + (change.T if transposed else change)


def save_tokenizer(pretrained: Pretrained, template: str | None, out: Path) -> None:
    if template is not None:
        pretrained.tokenizer.chat_template = template
    pretrained.tokenizer.save_pretrained(out)


def save_generation_config(
    pretrained: Pretrained, template: str | None, has_conversations: bool, out: Path
) -> None:
    config = pretrained.generation_config()
    # So that the model stops where it has learnt to. A base model's own template may end with another token.
    if (
        has_conversations
        and (end := ChatFormat(pretrained.tokenizer, template, pretrained.name).end_token) is not None
    ):
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        if end not in ends:
            config.eos_token_id = [each for each in (*ends, end) if each is not None]
    # Not save_pretrained(), which refuses settings that many published models have.
    config.to_json_file(out / "generation_config.json")
