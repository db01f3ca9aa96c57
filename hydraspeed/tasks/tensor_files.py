"""Weights that are read and written one at a time, for models that are larger than the memory."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hydraspeed.files import replacing

# The attribute of a parameter on the meta device that holds the function for its values.
READ_VALUES = "read_stored_values"


@dataclass(frozen=True)
class LazyTensor:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tensor.shape, tensor.dtype, tensor.detach)


def read_deferred(model: nn.Module) -> None:
    """For a model that no engine will place."""
    for parameter in model.parameters():
        if parameter.is_meta and (read := getattr(parameter, READ_VALUES, None)):
            real = nn.Parameter(read().to(parameter.dtype, copy=True), parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    with safetensors.safe_open(path, "pt") as file:
        mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: LazyTensor(each.shape, each.dtype, partial(_read_tensor, path, name))
        for name, each in mapped.items()
    }


def _read_tensor(path: Path, name: str) -> Tensor:
    """Opens the file anew each time, since what has been read of a mapped file counts as a process's memory."""
    with safetensors.safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def write_safetensors(
    path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] = {}
) -> None:
    """The library's own writer needs all tensors at once. The file is the header's length, the header, the data."""
    # The widest first, which keeps each aligned. Otherwise as given, since neighbours may be computed together.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        each = tensors[name]
        start, end = end, end + each.shape.numel() * each.dtype.itemsize
        header[name] = {
            "dtype": _name_of(each.dtype),
            "shape": list(each.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].read().contiguous().view(-1).view(torch.uint8).numpy().data)


def _name_of(dtype: torch.dtype) -> str:
    [(_, entry)] = safetensors.deserialize(
        safetensors.torch.save({"one": torch.empty(1, dtype=dtype, device="cpu")})
    )
    return str(entry["dtype"])
