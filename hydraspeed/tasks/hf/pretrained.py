"""A Hugging Face causal model's parts, loaded quietly and with errors that name `task.model`."""

import hashlib
import importlib.util
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hydraspeed.errors import ConfigError
from hydraspeed.private.transformers import from_config, read_pickled_weights
from hydraspeed.tasks.hf.hub import TOKENIZER_FILES, HubModel
from hydraspeed.tasks.hf.layout import Layout, Weights, are_equal, as_saved, tied_names
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.tensor_files import READ_VALUES, LazyTensor, read_safetensors

# In config.json, these change with no change to the model.
_INCIDENTAL = ("transformers_version", "_name_or_path", "use_cache")
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Pretrained:
    """Creating it reaches for neither transformers nor the network. A Hub model is read from its cache's folder."""

    def __init__(self, name: str, revision: str | None = None, strict: bool = True) -> None:
        """`strict` refuses a model whose training or export could not be right. A stored run may go on with one."""
        if importlib.util.find_spec("transformers") is None:
            raise ConfigError("This task needs transformers. Install it with: pip install 'hydraspeed[hf]'")
        if not isinstance(name, str) or not name:
            raise ConfigError(f"task.model: must be a model's name or a folder, not {name!r}.")
        folder = Path(name).expanduser()
        if folder.is_dir() and not (folder / "config.json").is_file():
            raise ConfigError(f"task.model: {folder} holds no config.json. save_pretrained() writes one.")
        if not folder.is_dir() and (folder.exists() or not _HUB_NAME.fullmatch(name)):
            raise ConfigError(f"task.model: {name} is neither a folder nor a name such as owner/model.")
        if folder.is_dir() and revision is not None:
            raise ConfigError(
                f"task.revision is for a model on the Hugging Face Hub, and {folder} is a folder."
            )
        self.name, self._strict = str(folder), strict
        self.hub = None if folder.is_dir() else HubModel(name, revision)

    @cached_property
    def config(self) -> Any:
        """The settings of the model's text part."""
        config, library = self._whole_config, _transformers()
        kind = type(config)
        # BERT and its kin load as causal models, and then see the very tokens that they are to predict.
        is_not_causal = kind in library.MODEL_FOR_MASKED_LM_MAPPING and not any(
            getattr(config, flag, False) for flag in ("is_decoder", "causal")
        )
        is_not_causal |= self._strict and _is_not_causal(config.get_text_config())
        if is_not_causal or kind not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ConfigError(f"task.model: {self.name} is a {config.model_type} model, which is not causal.")
        return config.get_text_config()

    @property
    def max_positions(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or sys.maxsize

    @cached_property
    def tokenizer(self) -> Any:
        self._fetch("tokenizer", TOKENIZER_FILES)
        tokenizer = self._load("AutoTokenizer", "tokenizer")
        # Where its files are missing, transformers makes up an empty one.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            advice = self.hub.way_to_fetch(self.hub.commit) if self.hub else "Save one beside the model."
            raise ConfigError(f"task.model: {self.name} holds no tokenizer. {advice}")
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """As they are in its config.json."""
        return dict(json.loads((self._folder / "config.json").read_bytes()))

    def download(self) -> None:
        """All that building the model reads."""
        for name in ("generation_config.json", "adapter_config.json"):
            self._file(name)
        self._weight_files  # noqa: B018
        if named := self.settings().get("transformers_weights"):
            self._shards(named)

    def load_model(self, loader: str = "AutoModelForCausalLM") -> Any:
        """In fp32 on every device, also if its files are quantized."""
        self.download()
        config, options = self._load("AutoConfig", "config"), {}
        if (quantization := self._quantization) is not None:
            # transformers would decide by the device, and train through kernels that pass no gradients.
            holder = config if getattr(config, "quantization_config", None) else config.get_text_config()
            holder.quantization_config = quantization | {"dequantize": True}
            options = {"config": config}
        model, report = self._load(
            loader, "weights", dtype=torch.float32, output_loading_info=True, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(f"task.model: {self.name} lacks {len(missing)} weights, such as {missing[0]}.")
        if quantization is None:
            return model
        if getattr(model, "is_quantized", False):
            try:
                model = model.dequantize(torch.float32)
            except NotImplementedError:
                raise ConfigError(
                    f"task.model: {self.name} is quantized with {quantization.get('quant_method')}, which "
                    "transformers cannot undo. Train the model that it was made from."
                ) from None
        return model.float().requires_grad_()

    def skeleton(self) -> Any:
        """The model with its parameters on the meta device. Its buffers, which no file may hold, are real."""

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
            if parameter is None or parameter.is_meta:
                return None
            return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        self.config  # noqa: B018 (it refuses a model that is not causal)
        with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
            config = self._load("AutoConfig", "config")
            return _transformers().AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def is_text_part(self, model: Any) -> bool:
        """Whether the causal model is only a part of the published one, which also has a vision tower, say."""
        return type(model.config) is not type(self._whole_config)

    def published(self) -> tuple[Any, dict[str, str]]:
        """A skeleton of the class that the model is published as, and its names for the causal model's layers."""
        if not self.is_text_part(model := self.skeleton()):
            return model, {}
        with torch.device("meta"):
            whole = from_config(
                getattr(_transformers(), self._published_class()), self._load("AutoConfig", "config")
            )
        own, theirs = (Layout(each, self._stored).names for each in (model, whole))
        return whole, {
            own[key].rpartition(".")[0]: theirs[key].rpartition(".")[0] for key in own.keys() & theirs
        }

    def _published_class(self) -> str:
        library, config = _transformers(), self._whole_config
        if named := [each for each in config.architectures or () if hasattr(library, each)]:
            return str(named[0])
        return str(library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.skeleton(), self._stored)

    def dequantized_tensors(self) -> Weights:
        """Those of its files, as they would be without quantization. That takes the whole model in memory."""
        if self._quantization is None:
            return self._stored
        is_part = self.is_text_part(self.skeleton())
        tensors = as_saved(self.load_model(self._published_class()) if is_part else self.load_model())
        # What no class reads, such as a layer that predicts further tokens, is of use only if it is not quantized.
        layers = {key.rpartition(".")[0] for key in tensors}
        unread = {
            key: each
            for key, each in self._stored.items()
            if not any(key.rsplit(".", depth)[0] in layers for depth in (1, 2, 3))
        }
        return tensors | (unread if all(each.dtype in _PLAIN_TYPES for each in unread.values()) else {})

    def weights(self, model: Any) -> dict[str, LazyTensor]:
        """By all the skeleton's names."""
        if (stored := self._stored_weights(model)) is not None:
            return stored
        loaded = self.load_model()
        tensors = loaded.state_dict()
        return {
            name: one
            for names in tied_names(loaded)
            for one in [LazyTensor.of(tensors[names[0]])]
            for name in names
        }

    def _stored_weights(self, model: Any) -> dict[str, LazyTensor] | None:
        """None if only from_pretrained knows how to make the files fit."""
        if self._quantization is not None:
            return None
        found, tensors, weights = self.layout.weights, model.state_dict(), dict[str, LazyTensor]()
        for names in tied_names(model):
            stored = [found[name] for name in names if name in found]
            if not stored or stored[0].shape != tensors[names[0]].shape or not are_equal(stored):
                return None
            weights |= dict.fromkeys(names, stored[0])
        return weights

    def deferred_model(self, or_whole: bool = True) -> Any:
        """Each parameter's values are read when the engine places it, where that is possible."""
        model = self.skeleton()
        if self._strict:
            self._require_exportable()
        if (weights := self._stored_weights(model)) is None:
            if not or_whole:
                raise ConfigError(
                    f"task.quantize: {self.name} could be loaded only whole and in fp32, since "
                    + (
                        "it is quantized already. Name the model that it was made from."
                        if self._quantization
                        else "only transformers can read its files. Save it again with save_pretrained()."
                    )
                )
            notices().facts["Loading"] = (
                "whole on each rank, since only transformers can read this model's files"
            )
            return self.load_model()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_meta:
                setattr(tensor, READ_VALUES, weights[name].read)
            else:
                tensor.data.copy_(weights[name].read())
        return model

    def _require_exportable(self) -> None:
        if self._whole_config.is_encoder_decoder:
            raise ConfigError(
                f"task.model: {self.name} has an encoder, without which its decoder would be another model than "
                "the one that an export loads as. hf_lm trains models that have only a decoder."
            )
        if self._file("adapter_config.json"):
            raise ConfigError(
                f"task.model: {self.name} holds a model and an adapter. Merge the two, or move the adapter away."
            )
        if self._quantization is None and (name := self.layout.irreversible()):
            raise ConfigError(
                f"task.model: transformers cannot write {name} back in the form that {self.name} has it in, so "
                "the result could not be exported. Save the model with save_original_format=False, and train that."
            )

    def checksum(self) -> str:
        """Of the weights' files and of the settings. It reads them all."""
        digest = hashlib.sha256(
            repr(sorted(item for item in self.settings().items() if item[0] not in _INCIDENTAL)).encode()
        )
        for path in self._weight_files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def generation_config(self) -> Any:
        if self._file("generation_config.json") is None:
            return _transformers().GenerationConfig.from_model_config(self.config)
        return self._load("GenerationConfig", "generation config")

    def files_like(self, patterns: Sequence[str]) -> list[Path]:
        try:
            self._fetch("other files", patterns)
        except ConfigError:
            notices().note(
                f"The Hub cannot be reached: of the other files of {self.name}, the cache's are taken."
            )
        return sorted({path for pattern in patterns for path in self._folder.glob(pattern) if path.is_file()})

    @property
    def _folder(self) -> Path:
        return self.hub.folder if self.hub else Path(self.name)

    @cached_property
    def _whole_config(self) -> Any:
        return self._load("AutoConfig", "config")

    @cached_property
    def _quantization(self) -> dict[str, Any] | None:
        parts = (self._whole_config, self.config)
        return next(filter(None, (getattr(each, "quantization_config", None) for each in parts)), None)

    @cached_property
    def _stored(self) -> dict[str, LazyTensor]:
        tensors: dict[str, LazyTensor] = {}
        with self._explaining("weights"):
            for path in self._weight_files:
                if path.suffix == ".safetensors":
                    tensors |= read_safetensors(path)
                else:
                    tensors |= {key: LazyTensor.of(each) for key, each in read_pickled_weights(path).items()}
        return tensors

    @cached_property
    def _weight_files(self) -> list[Path]:
        wholes = ("model.safetensors", "pytorch_model.bin")
        names = (whole + ending for whole in wholes for ending in ("", ".index.json"))
        return next(filter(None, map(self._shards, names)), [])

    def _shards(self, name: str) -> list[Path]:
        """A file of weights, or those that an index lists. Empty if there is no such file."""
        if (path := self._file(name)) is None or path.suffix != ".json":
            return [path] if path else []
        with self._explaining("weights"):
            names = sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        self._fetch("weights", names)
        return sorted(self._folder / each for each in names)

    def _file(self, name: str) -> Path | None:
        if not (path := self._folder / name).is_file():
            self._fetch(f"file {name}", [name])
        return path if path.is_file() else None

    def _fetch(self, what: str, patterns: Sequence[str]) -> None:
        if self.hub:
            _transformers()  # For its silencing of the client.
            with self._explaining(what):
                self.hub.fetch(patterns)

    def _load(self, loader: str, what: str, **options: Any) -> Any:
        with self._explaining(what):
            # Left open, trust_remote_code would put a question to a rank that has no terminal.
            return getattr(_transformers(), loader).from_pretrained(
                str(self._folder), trust_remote_code=False, **options
            )

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            reason = str(error).strip().partition("\n")[0]
            advice = f"\n{self.hub.way_to_fetch(self.hub.commit)}" if self.hub else ""
            raise ConfigError(
                f"task.model: cannot load the {what} of {self.name}: {reason}{advice}"
            ) from None


def _is_not_causal(config: Any) -> bool:
    """Whether a token's logits depend on later ones, as in a decoder that was made into an embedding model."""
    return (
        config.model_type in ("cpmant", "prophetnet", "xlnet")
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "is_causal", True) is False
    )


def _transformers() -> Any:
    # Unless this is set, each forked loader worker warns about the tokenizer, which it never uses.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    import huggingface_hub
    import transformers

    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        huggingface_hub.logging.set_verbosity_error()
        # It misses a kernel for inference, on each import.
        logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    return transformers
