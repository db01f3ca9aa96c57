"""Length balancing: gives ranks shares of equal cost, so that none waits for another. Pure arithmetic."""

import heapq
from collections.abc import Sequence

import numpy as np

from hydraspeed.config.batch import balanced_part

# A swap compares all pairs of two shares. Larger shares come out even without any.
_MOST_SWAPS, _LARGEST_SWAPPED_SHARE = 16, 256


def balance_by_length(costs: Sequence[float], ranks: int) -> list[int]:
    """A new order of the step's positions, which is then cut into shares and micro-batches as ever.

    Each share is sorted by cost. So a micro-batch holds like samples, which need little padding, and the ranks'
    passes take like times, which matters where each ends in an exchange.
    """
    room = [len(balanced_part(range(len(costs)), ranks, rank)) for rank in range(ranks)]
    shares: list[list[int]] = [[] for _ in room]
    # Of two ranks with equal loads, the one with less room left takes the costlier sample.
    loads = [(0.0, room[rank], rank) for rank in range(ranks) if room[rank]]
    heapq.heapify(loads)
    for position in sorted(range(len(costs)), key=lambda each: -costs[each]):
        load, left, rank = heapq.heappop(loads)
        shares[rank].append(position)
        if left > 1:
            heapq.heappush(loads, (load + costs[position], left - 1, rank))
    if ranks > 1 and room[-1] and room[0] <= _LARGEST_SWAPPED_SHARE:
        _swap_to_balance(shares, costs)
    return [position for share in shares for position in sorted(share, key=lambda each: (-costs[each], each))]


def _swap_to_balance(shares: list[list[int]], costs: Sequence[float]) -> None:
    """By swaps between the heaviest share and the lightest."""
    values = np.asarray(costs, dtype=np.float64)
    totals = np.array([values[share].sum() for share in shares])
    for _ in range(_MOST_SWAPS):
        heavy, light = int(totals.argmax()), int(totals.argmin())
        moved, gap = (
            np.subtract.outer(values[shares[heavy]], values[shares[light]]),
            totals[heavy] - totals[light],
        )
        give, take = np.unravel_index(np.abs(gap - 2 * moved).argmin(), moved.shape)
        if not 0 < moved[give, take] < gap:
            return
        shares[heavy][give], shares[light][take] = shares[light][take], shares[heavy][give]
        totals[heavy] -= moved[give, take]
        totals[light] += moved[give, take]
