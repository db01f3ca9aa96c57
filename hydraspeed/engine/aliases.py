"""Tensors that share memory, as after `b.weight.data = a.weight.data.t()`."""

from collections.abc import Iterable

import torch
from torch import Tensor


def overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those whose range of addresses meets another's. Neighbours in one buffer do not count."""
    real = {each for each in tensors if each.layout == torch.strided and not each.is_meta and each.numel()}
    found: set[Tensor] = set()
    furthest, reach = None, ("", 0)
    for tensor in sorted(real, key=lambda each: (str(each.device), each.data_ptr())):
        device, start = str(tensor.device), tensor.data_ptr()
        if furthest is not None and (device, start) < reach:
            found |= {furthest, tensor}
        if (end := (device, start + len(bytes_of(tensor)))) > reach:
            furthest, reach = tensor, end
    return found


def bytes_of(tensor: Tensor) -> range:
    """Of its storage, from its first value to its last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return range(start * tensor.element_size(), (start + last + 1) * tensor.element_size())
