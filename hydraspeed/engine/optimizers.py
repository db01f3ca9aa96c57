"""Gets the fastest form of an optimizer's update."""

import torch
from torch.optim import Optimizer

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)


def fuse(optimizer: Optimizer) -> None:
    """Switch a fresh Adam to its one-pass kernel, unless the user has chosen an implementation."""
    if type(optimizer) not in _FUSABLE or optimizer.state:
        return
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if not chosen and all(each.is_floating_point() and each.is_contiguous() for each in group["params"]):
            group["fused"] = True
