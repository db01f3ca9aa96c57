"""Writes a folder that transformers loads, or an adapter that peft does, one tensor at a time."""

import json
import shutil
from pathlib import Path
from typing import Any

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import ChatFormat
from hydraspeed.tasks.hf.layout import Layout, Weights, are_equal, as_saved, tied_names
from hydraspeed.tasks.hf.lora import Adapter
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.tensor_files import write_safetensors

WHOLE, ADAPTER = "model.safetensors", "adapter_model.safetensors"
# What belongs to a model beside its weights, config and tokenizer. A folder may hold data and secrets too.
_OTHER_FILES = (
    *("*processor*.json", "chat_template.json", "*.model", "*.tiktoken", "tekken.json"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
)


def export_adapter(pretrained: Pretrained, adapter: Adapter, out: Path) -> Path:
    """Under the names of the published class and of its text part. peft only warns of names that do not fit."""
    published, layers = pretrained.published()
    config, hub = adapter.config_for(published, layers), pretrained.hub
    config.base_model_name_or_path = hub.name if hub else str(Path(pretrained.name).absolute())
    config.revision = hub and hub.commit
    config.inference_mode = True
    write_safetensors(out / ADAPTER, adapter.tensors(layers) | adapter.tensors({}))
    config.save_pretrained(str(out))
    return out / ADAPTER


def export_model(pretrained: Pretrained, weights: Weights, out: Path, from_scratch: bool) -> Path:
    """The base's files, with these weights in them. In fp32, since half types would round most of a change away."""
    model = pretrained.skeleton()
    tensors, tied = model.state_dict(), tied_names(model)
    if {name: each.shape for name, each in weights.items()} != {
        name: each.shape for name, each in tensors.items()
    }:
        raise ConfigError(f"task.model: {pretrained.name} is no longer the model that this run began with.")
    stored = {} if from_scratch else pretrained.dequantized_tensors()
    if not stored and not from_scratch and pretrained.is_text_part(model):
        raise ConfigError(
            f"task.model: the weights of {pretrained.name} are gone, and the run has only its text part. Restore them."
        )
    layout = Layout(model, stored or as_saved(model))
    settings = json.loads(model.config.to_json_string()) if from_scratch else pretrained.settings()
    changes: dict[str, Any] = {"dtype": "float32", "torch_dtype": "float32"}
    files = layout.stored_form(weights)
    for names in tied:
        # A tie that the base's files did not keep, the run has not kept either.
        if not are_equal([weights[name] for name in names]):
            changes["tie_word_embeddings"] = settings["tie_word_embeddings"] = False
        elif layout.weights.keys() & names:
            continue
        files |= {name: weights[name] for name in names if name not in layout.weights}
    write_safetensors(out / WHOLE, files)
    if from_scratch or not pretrained.is_text_part(model):
        settings["architectures"] = [type(model).__name__]
    # Python's JSON, which has the Infinity of some configs.
    (out / "config.json").write_text(
        json.dumps(_changed(settings | {"dtype": None}, changes), indent=2) + "\n"
    )
    return out / WHOLE


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """In the configs of a model's parts too."""
    return {
        key: _changed(value, changes) if isinstance(value, dict) else changes.get(key, value)
        for key, value in settings.items()
        if key not in ("quantization_config", "transformers_weights")
    }


def copy_other_files(pretrained: Pretrained, template: str | None, out: Path) -> None:
    for path in pretrained.files_like(_OTHER_FILES):
        # A processor would prefer that template to the one that was trained with.
        if template is None or path.name != "chat_template.json":
            shutil.copyfile(path, out / path.name)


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
