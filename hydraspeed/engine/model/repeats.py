"""Whether a pass that ran again gave what it gave the first time. If not, its gradient is another function's."""

from typing import Any

import torch
from torch import Tensor

from hydraspeed.private.torch import tree_leaves

_VALUES = 4096


def excerpt(output: Any) -> list[Tensor]:
    """Some values from all over each floating-point tensor."""
    tensors = (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.is_floating_point())
    flat = (each.detach().reshape(-1) for each in tensors if each.layout == torch.strided)
    # An odd stride, so as not to stay in one column.
    return [each[:: len(each) // _VALUES | 1].clone() for each in flat]


def differ(first: list[Tensor], second: list[Tensor]) -> bool:
    """By more than kernels do that add in another order."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return True
    for one, other in zip(first, second, strict=True):
        tolerance = max(1e-4, 4 * torch.finfo(one.dtype).eps, 4 * _autocast_rounding(one))
        one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
        if (one - other).norm() > tolerance * one.norm():
            return True
    return False


def _autocast_rounding(tensor: Tensor) -> float:
    kind = tensor.device.type
    return torch.finfo(torch.get_autocast_dtype(kind)).eps if torch.is_autocast_enabled(kind) else 0.0
