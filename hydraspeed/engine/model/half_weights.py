"""Weights in the compute type, and the fp32 masters of those that are trained.

A weight is its master, rounded. Wherever it is not, the script has edited it, and the edit goes to the master.
"""

import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hydraspeed.accelerator import accelerator_of
from hydraspeed.engine.model.hooks import Hooks, OfThisModel
from hydraspeed.engine.parameters import Entry, Master, ParameterTable

HALF_TYPES = (torch.float16, torch.bfloat16)
# Their kernels want weights at least as wide as their input and their buffers, and a CPU's autocast leaves them alone.
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_LEAST_CHUNK, _MOST_CHUNKS = 1 << 18, 32


def narrow(parameter: Tensor, values: Tensor) -> None:
    """Give the parameter these half values. Its gradient still accumulates in fp32."""
    parameter.grad, parameter.data = None, values
    parameter.grad_dtype = torch.float32


def accept_half_gradients(parameter: Tensor) -> bool:
    """For a reducer that widens them as it copies them. Autograd's own cast would be a second pass, and a buffer."""
    if is_half := parameter.dtype in HALF_TYPES:
        parameter.grad_dtype = None
    return is_half


def gradient_type(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def give_whole_master(entry: Entry, dtype: torch.dtype) -> None:
    """For a parameter that every rank updates."""
    parameter = entry.parameter
    master = nn.Parameter(parameter.detach().to(torch.float32, copy=True))
    # Optimizers read marks that a script has put on its parameters.
    vars(master).update(entry.attributes)
    entry.masters = [Master(master, None)]
    if parameter.dtype != dtype:
        storage = weakref.ref(parameter.untyped_storage())
        narrow(parameter, parameter.detach().to(dtype))
        if storage() is not None:
            warn_of_view()


def warn_of_view() -> None:
    warnings.warn(
        "Something still holds a view of a weight, such as an earlier state_dict(). With half_weights it keeps its "
        "memory, and cannot be used after the first step.",
        stacklevel=2,
    )


@torch.no_grad()
def take_edits(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """By comparing values, since an edit through `.data` leaves no other trace."""
    if masters and accelerator_of(masters[0].device).is_gpu:
        _take_edits_unseen(masters, weights)
        return
    for master, weight in zip(masters, weights, strict=True):
        pairs = [(master, weight := weight.cpu())]
        if master.is_contiguous() and weight.is_contiguous():
            chunks = accelerator_of(master.device).chunks(master.numel())
            pairs = [(master.view(-1)[chunk], weight.view(-1)[chunk]) for chunk in chunks]
        for full, half in pairs:
            if not _same_bits(rounded := full.to(half.dtype), half):
                full.copy_(torch.where(rounded == half, full, half))


def _take_edits_unseen(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Without asking the device for an answer. Small tensors go together and large ones in parts, to bound memory."""
    length = max(_LEAST_CHUNK, sum(map(Tensor.numel, masters)) // _MOST_CHUNKS)
    batches, filled = list[list[tuple[Tensor, Tensor]]]([[]]), 0
    for master, weight in zip(masters, weights, strict=True):
        master, weight = torch.atleast_1d(master, weight)
        rows = max(1, length * len(master) // max(1, master.numel()))
        for pair in zip(master.split(rows), weight.split(rows), strict=True):
            if (filled := filled + pair[0].numel()) > length and batches[-1]:
                batches, filled = [*batches, []], pair[0].numel()
            batches[-1].append(pair)
    for batch in batches:
        parts = [part for part, _ in batch]
        full, half = (torch.cat([each.reshape(-1) for each in side]) for side in zip(*batch, strict=True))
        taken = torch.where(full.to(half.dtype) == half, full, half).split([each.numel() for each in parts])
        torch._foreach_copy_(parts, [each.view(part.shape) for each, part in zip(taken, parts, strict=True)])


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """Far quicker than comparing half values one by one."""
    if first.dim() == 1 and second.is_contiguous() and not (len(first) % 4 or second.storage_offset() % 4):
        return torch.equal(first.view(torch.int64), second.view(torch.int64))
    return torch.equal(first, second)


def attach(table: ParameterTable, hooks: Hooks) -> None:
    for module in table.model.modules():
        if not isinstance(module, torch.jit.ScriptModule) and list(module.parameters(recurse=False)):
            hooks.keep(module.register_load_state_dict_pre_hook(OfThisModel(partial(_load_masters, table))))
            if isinstance(module, _NORMS):
                hooks.keep(module.register_forward_pre_hook(_widen_weights, with_kwargs=True))
                hooks.keep(module.register_forward_hook(_forget_wide_weights, always_call=True))


def release(table: ParameterTable) -> None:
    """Leave an ordinary half-precision model."""
    for entry in table:
        if not entry.is_dtensor and entry.parameter.dtype in HALF_TYPES:
            # No type, since one that was set would outlast a later model.float().
            entry.parameter.grad = entry.parameter.grad_dtype = None


@torch.no_grad()
def _load_masters(
    table: ParameterTable, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """What `load_state_dict` is about to round reaches the masters whole."""
    for name, parameter in module.named_parameters(recurse=False):
        entry, values = table.get(parameter), state.get(prefix + name)
        if entry and entry.has_half_weight and isinstance(values, Tensor) and values.shape == parameter.shape:
            parameter.data_ptr()  # Waits for an update that is still under way.
            for shard in entry.shards or ():
                shard.weight.copy_(values.reshape(-1)[shard.start : shard.start + len(shard.weight)])
            if entry.shards is None:
                entry.masters[0].tensor.copy_(values)


def _widen_weights(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    others = (*args, *kwargs.values(), *module._buffers.values())
    if any(isinstance(each, Tensor) and each.dtype == torch.float32 for each in others):
        for name in ("weight", "bias"):
            if name in module._parameters and (weight := getattr(module, name)) is not None:
                # An attribute of the object hides the parameter.
                vars(module)[name] = weight.float()


def _forget_wide_weights(module: nn.Module, *_: Any) -> None:
    for name in ("weight", "bias"):
        if name in module._parameters:
            vars(module).pop(name, None)
