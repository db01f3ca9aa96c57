"""Hybrid sharding: each shard group has reduced its own gradients, and the groups now average their shards.

That follows the last backward pass, and does not overlap with it.
"""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parallel.layout import Layout, cut, overlap

# More buckets than this would only take memory.
_MOST_IN_FLIGHT = 4


def average_replicas(gradients: Sequence[Tensor], exchange: Exchange) -> None:
    """In place. They are flat, and have the same lengths in every group. Every rank calls this."""
    if exchange.replicas is None or not gradients:
        return
    layout = Layout.of(gradients, exchange, exchange.replicas.size)
    in_flight: deque[tuple[Wait, list[tuple[Tensor, Tensor]]]] = deque()

    def finish_one() -> None:
        wait, parts = in_flight.popleft()
        wait()
        for own, packed in parts:
            own.copy_(packed, non_blocking=True)

    for bucket, (whole, members) in enumerate(zip(layout.buckets, layout.members, strict=True)):
        if len(in_flight) == _MOST_IN_FLIGHT:
            finish_one()
        buffer, parts = exchange.zeros(len(whole)), []
        for index in members:
            shared = overlap(span := layout.spans[index], whole)
            own = cut(gradients[index], shared, span.start)
            parts.append((own, cut(buffer, shared, whole.start).copy_(own, non_blocking=True)))
        in_flight.append((exchange.replicas.all_reduce(buffer, bucket), parts))
    while in_flight:
        finish_one()
    exchange.free_buffers()
    if gradients[0].device != exchange.device:
        exchange.accelerator.synchronize()
