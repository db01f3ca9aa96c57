"""`zero_to_fp32`'s functions, on our checkpoints. They need no ranks."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import Tensor, nn

from hydraspeed.engine.checkpoint.reader import Checkpoint, require_ours
from hydraspeed.errors import CheckpointError, ConfigError
from hydraspeed.files import replacing, write_json, write_whole
from hydraspeed.stored import LATEST
from hydraspeed.tasks.tensor_files import LazyTensor, write_safetensors

Folder = str | os.PathLike[str]
Model = TypeVar("Model", bound=nn.Module)
# What transformers would load from a folder.
_WEIGHT_FILE = re.compile(r"(pytorch_model|model)(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?")
_CONVERTER = """#!/usr/bin/env python
# python zero_to_fp32.py . OUT writes the weights in fp32. It needs hydraspeed.
from hydraspeed.dropin.weight_files import *

if __name__ == "__main__":
    main()
"""


class _Lazy(Mapping[str, Tensor]):
    """Reads a tensor each time that it is asked for."""

    def __init__(self, weights: dict[str, LazyTensor]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> Mapping[str, Tensor]:
    checkpoint = _open(Path(checkpoint_dir), tag)
    weights = _weights(checkpoint, exclude_frozen_parameters)
    return _Lazy(weights) if lazy_mode else _read(weights) | checkpoint.values["extra"]


def load_state_dict_from_zero_checkpoint(model: Model, checkpoint_dir: Folder, tag: object = None) -> Model:
    """As in DeepSpeed, the model moves to the CPU, and may have more or fewer names than the checkpoint."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if len(model.cpu().load_state_dict(state, strict=False).unexpected_keys) == len(state):
        raise ConfigError(
            f"The checkpoint in {checkpoint_dir} is of another model: they have no name in common."
        )
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Into `output_dir`, under the file names that transformers loads."""
    weights, out = _weights(_open(Path(checkpoint_dir), tag), exclude_frozen_parameters), Path(output_dir)
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    parts, index = _split(weights, max_shard_size), f"{stem}.{suffix}.index.json"
    files = {
        f"{stem}-{number:05}-of-{len(parts):05}.{suffix}" if len(parts) > 1 else f"{stem}.{suffix}": part
        for number, part in enumerate(parts, 1)
    }
    written = {*files, *([index] if len(parts) > 1 else [])}
    for other in (
        each for each in out.glob("*") if _WEIGHT_FILE.fullmatch(each.name) and each.name not in written
    ):
        raise ConfigError(
            f"{other} could be loaded in place of the new weights. Remove it, or use another folder."
        )
    for name, part in files.items():
        if safe_serialization:
            write_safetensors(out / name, part)
        else:
            with replacing(out / name) as file:
                torch.save(_read(part), file)
    if len(parts) > 1:
        where = {name: file for file, part in files.items() for name in part}
        write_json(
            out / index, {"metadata": {"total_size": sum(map(_bytes, weights.values()))}, "weight_map": where}
        )


def leave_converter(folder: Path) -> None:
    """Where users of DeepSpeed look for it. One that DeepSpeed has left still serves its own checkpoints."""
    if not (path := folder / "zero_to_fp32.py").exists():
        write_whole(path, _CONVERTER)
        path.chmod(path.stat().st_mode | 0o111)


def main() -> None:
    """That script, with the arguments of DeepSpeed's."""
    parser = argparse.ArgumentParser(
        description="Write a checkpoint's weights in fp32, for transformers to load."
    )
    parser.add_argument("checkpoint_dir", help=f"the folder with the file '{LATEST}'")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="default: the latest")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except (ConfigError, CheckpointError) as error:
        parser.error(str(error))


def _open(parent: Path, tag: object) -> Checkpoint:
    if tag is None:
        if not (parent / LATEST).is_file():
            raise CheckpointError(
                f"{parent} has no file named '{LATEST}'. Give save_checkpoint()'s folder, or a tag."
            )
        tag = (parent / LATEST).read_text().strip()
    require_ours(parent / str(tag))
    return Checkpoint(parent / str(tag))


def _weights(checkpoint: Checkpoint, without_frozen: bool) -> dict[str, LazyTensor]:
    def widened(each: LazyTensor) -> LazyTensor:
        if each.dtype not in (torch.float16, torch.bfloat16):
            return each
        return replace(each, dtype=torch.float32, read=lambda: each.read().float())

    weights = {name: widened(each) for name, each in checkpoint.lazily("model/").items()}
    weights |= {name: weights[source] for name, source in checkpoint.values["aliases"].items()}
    if not without_frozen:
        return weights
    if checkpoint.values["frozen"] is None:
        raise ConfigError(
            f"exclude_frozen_parameters: {checkpoint.folder} is too old to say which were frozen."
        )
    frozen = set(checkpoint.values["frozen"])
    return {name: each for name, each in weights.items() if name not in frozen}


def _read(weights: dict[str, LazyTensor]) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    tensors = {each: each.read() for each in set(weights.values())}
    return {name: tensors[each] for name, each in weights.items()}


def _split(weights: dict[str, LazyTensor], most: str | int | None) -> list[dict[str, LazyTensor]]:
    try:
        limit = float("inf") if most is None else TypeAdapter(ByteSize).validate_python(most)
    except ValidationError:
        raise ConfigError(f"max_shard_size: {most!r:.80} is not a size such as '5GB'.") from None
    parts: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for name, each in weights.items():
        if parts[-1] and filled + _bytes(each) > limit:
            parts.append({})
            filled = 0
        parts[-1][name] = each
        filled += _bytes(each)
    return parts


def _bytes(each: LazyTensor) -> int:
    return each.shape.numel() * each.dtype.itemsize
