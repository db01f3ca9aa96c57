"""Large buffers that live for many steps."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21


def zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On Linux in huge pages, which makes each of a step's passes over the buffer quicker."""
    size = length * dtype.itemsize
    if device.type != "cpu" or size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(length, dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)
