"""The size of a gradient that lies in many tensors."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# The error of an fp32 sum grows with its length; pieces of this length are added up in fp64.
_PIECE = 1 << 20


def gradient_values(holders: Iterable[Tensor]) -> list[Tensor]:
    """The stored values of dense or coalesced gradients, which can be scaled in place."""
    gradients = (holder.grad for holder in holders if holder.grad is not None)
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def square_sum(tensors: Sequence[Tensor]) -> float:
    """Not finite exactly if a value is not. On CUDA, this is the one point at which a step synchronises."""
    if not tensors:
        return 0.0
    if tensors[0].is_cuda:
        total = torch.stack(torch._foreach_norm(list(tensors))).double().square().sum().item()
    else:
        flats = (tensor.reshape(-1) for tensor in tensors)
        pieces = (piece for flat in flats for piece in (flat.split(_PIECE) if len(flat) > _PIECE else [flat]))
        total = sum(torch.dot(piece, piece).item() for piece in pieces)
    if total == math.inf:  # Finite values may have squares that fp32 cannot hold.
        pieces = (piece for tensor in tensors for piece in tensor.reshape(-1).split(_PIECE))
        total = sum(piece.double().square().sum().item() for piece in pieces)
    return float(total)
