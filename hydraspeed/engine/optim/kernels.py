"""Gives the optimizer's kernel its gradients in the form that it takes, and makes the most of a fused one."""

from typing import Any

import torch
from torch.optim import Optimizer

from hydraspeed.comm.sparse import as_rows, from_rows
from hydraspeed.engine.optim.scaling import gradient_values
from hydraspeed.engine.parameters import parameters_of

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)


def step_class(optimizer: Optimizer) -> type:
    """A subclass that changes only the arguments says so with `same_step_as`, which its own subclasses lack."""
    kind: type = vars(type(optimizer)).get("same_step_as", type(optimizer))
    return kind


def fuse(optimizer: Optimizer) -> None:
    """Switch a fresh Adam to its one-pass kernel, unless the user has chosen an implementation."""
    if step_class(optimizer) not in _FUSABLE or optimizer.state:
        return
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if not chosen and all(each.is_floating_point() and each.is_contiguous() for each in group["params"]):
            group["fused"] = True


def step_scaled(optimizer: Optimizer, factor: float) -> None:
    """Step with the gradients multiplied by `factor`, which unscales and clips them."""
    groups = optimizer.param_groups
    _match_layouts(optimizer)
    values = gradient_values(parameters_of(optimizer)) if factor != 1 else []
    fused = step_class(optimizer) in _FUSABLE and all(group["fused"] for group in groups)
    # Between devices, Adam would copy the divisor without waiting for it.
    on_one_device = len({each.device for each in values}) == 1
    if fused and on_one_device and values[0].dtype == torch.float32 and 1e-30 < factor < 1e30:
        # The kernel divides as it reads, as it does for GradScaler, which saves a pass over the gradients.
        vars(optimizer)["grad_scale"] = torch.full(
            (), 1 / factor, dtype=torch.float32, device=values[0].device
        )
    elif values:
        torch._foreach_mul_(values, factor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)


def _match_layouts(optimizer: Optimizer) -> None:
    """A fused kernel walks through memory. A script may have set a gradient, or a memory format, since `fuse`."""
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None or parameter.dim() == 0:
                continue
            if gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            state = optimizer.state.get(parameter, {}) if parameter.dim() > 1 else {}
            for key, value in state.items():
                if (
                    torch.is_tensor(value)
                    and value.shape == parameter.shape
                    and value.stride() != parameter.stride()
                ):
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def takes_sparse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether a sparse gradient gives this group the update that the dense one would, or must be sparse."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        return True
    touches_every_row = any(group.get(option) for option in ("weight_decay", "momentum", "fused"))
    return type(optimizer) in (torch.optim.SGD, torch.optim.Adagrad) and not touches_every_row


def fit_gradients(optimizer: Optimizer) -> None:
    """Give each gradient the layout that its optimizer takes."""
    needs_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for group in optimizer.param_groups:
        keeps_sparse = takes_sparse(optimizer, group)
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse and not keeps_sparse:
                parameter.grad = gradient.to_dense()
            elif needs_sparse and not gradient.is_sparse:
                parameter.grad = from_rows(*as_rows(gradient, parameter), parameter.shape)
