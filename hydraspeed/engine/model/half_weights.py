"""Weights in the compute type, and the fp32 masters of those that are trained. A weight is its master, rounded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parameters import Entry, Master, ParameterTable

HALF_TYPES = (torch.float16, torch.bfloat16)
# Their kernels want weights at least as wide as their input and their buffers, and a CPU's autocast leaves them alone.
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def narrow(parameter: Tensor, values: Tensor) -> None:
    """Give the parameter these half values. Its gradient still accumulates in fp32."""
    parameter.grad, parameter.data = None, values
    parameter.grad_dtype = torch.float32


def accept_half_gradients(parameter: Tensor) -> None:
    """For a strategy that widens them as it copies them. Autograd's own cast would be a second pass, and a buffer."""
    if parameter.dtype in HALF_TYPES:
        parameter.grad_dtype = None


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
        narrow(parameter, parameter.detach().to(dtype))


@contextmanager
def attached(table: ParameterTable) -> Iterator[None]:
    """Afterwards it is an ordinary half-precision model."""
    hooks = Hooks()
    for module in table.model.modules():
        if isinstance(module, _NORMS) and list(module.parameters(recurse=False)):
            hooks.keep(module.register_forward_pre_hook(_widen_weights, with_kwargs=True))
            hooks.keep(module.register_forward_hook(_forget_wide_weights, always_call=True))
    yield
    hooks.remove()
    for entry in table:
        if not entry.is_dtensor and entry.parameter.dtype in HALF_TYPES:
            # No type, since one that was set would outlast a later model.float().
            entry.parameter.grad = entry.parameter.grad_dtype = None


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
