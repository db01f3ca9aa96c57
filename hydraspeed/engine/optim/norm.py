"""The size of a gradient that lies in many tensors."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor

from hydraspeed.accelerator import Accelerator
from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parameters import GradientHolder, ParameterTable


def gradient_norm(table: ParameterTable, exchange: Exchange) -> float:
    """Of the reduced gradient, with the same bits on every rank."""
    total = _square_sum(gradient_values(table.replicated()), exchange.accelerator)
    if any(entry.shards is not None for entry in table):
        own = _square_sum(gradient_values(table.shards()), exchange.accelerator)
        total += sum(term for [term] in exchange.world.all_gather([own]))
    return math.sqrt(total)


def gradient_values(holders: Iterable[GradientHolder]) -> list[Tensor]:
    """The stored values of dense or coalesced gradients, which can be scaled in place."""
    gradients = (holder.grad for holder in holders if holder.grad is not None)
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def _square_sum(tensors: Sequence[Tensor], accelerator: Accelerator) -> float:
    """Not finite exactly if a value is not. On a GPU, this is the one point at which a step synchronises."""
    total = accelerator.of(tensors[0]).square_sum(tensors) if tensors else 0.0
    if total == math.inf:  # Finite values may have squares that fp32 cannot hold.
        chunks = (chunk for tensor in tensors for chunk in tensor.reshape(-1).split(1 << 20))
        total = sum(chunk.double().square().sum().item() for chunk in chunks)
    return total
