"""Brings a batch to the device, however its tensors are nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def to_device(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        return value.to(device, non_blocking=True) if isinstance(value, Tensor) else value.to(device)

    return _map(batch, move)


def on_host(batch: Any, copy: bool = False) -> Any:
    """Without a `copy`, a row of a tensor keeps all of that alive, and is pickled with it."""
    return _map(
        batch, lambda each: each.detach().to("cpu", copy=copy) if isinstance(each, Tensor) else each.to("cpu")
    )


def pinned(batch: Any) -> Any:
    """So that the copy need not wait for the device. torch's own way fails on GPU tensors and on expanded ones."""

    def pin(value: Any) -> Any:
        if (
            type(value) is not Tensor
            or not value.is_cpu
            or value.layout != torch.strided
            or value.requires_grad
        ):
            return value
        return torch.empty_like(value, pin_memory=True).copy_(value)

    return _map(batch, pin)


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({key: _map(item, function) for key, item in value.items()})
        return mapped
    if hasattr(value, "to"):  # Tensors; and PackedSequence, graph batches and the like, which know best.
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        holder = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(holder, field.name, _map(getattr(value, field.name), function))
        return holder
    return value
