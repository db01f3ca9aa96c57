"""Stage 0's buckets where an all-reduce is our own two halves: a reduce-scatter, and an all-gather.

The norm needs only the first. So the second, and the update after it, can run under the next forward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT
from hydraspeed.comm.exchange import AsyncExchange, Wait
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parallel.buckets import Buckets
from hydraspeed.engine.parallel.layout import Layout, cut


class HalvedBuckets(Buckets):
    def __init__(
        self, parameters: Sequence[Tensor], layout: Layout, exchange: AsyncExchange, hooks: Hooks
    ) -> None:
        # Whether the next step is to stop after the first half, and whether this one has.
        self.stops_halfway = self.is_halfway = False
        self._norms: dict[int, Tensor] = {}
        super().__init__(parameters, layout, exchange, hooks)

    @property
    def is_settled(self) -> bool:
        return super().is_settled and not self.is_halfway

    def reset(self) -> None:
        super().reset()
        self.is_halfway = False

    def start_second_half(self, bucket: int) -> Wait:
        return self._exchange.second_half(self._bucket(bucket), bucket)

    def complete(self) -> None:
        """Every rank calls this."""
        for wait in [
            self.start_second_half(each) for each in range(len(self._layout.buckets)) if self.is_halfway
        ]:
            wait()
        self.is_halfway = False

    def own_square_sum(self) -> float:
        """Of this rank's part of the mean, as all ranks will hold it: the same bits after one half as after both."""
        norms = [
            self._norms[bucket]
            if self.is_halfway
            else _block_norms(self._exchange.own_part(self._bucket(bucket)))
            for bucket in range(len(self._layout.buckets))
        ]
        return torch.cat(norms).double().square().sum().item() if norms else 0.0

    def _begin(self) -> None:
        if not self.has_sent:
            self.is_halfway = self.stops_halfway and not self._exchange.is_auditing
        super()._begin()

    def _send(self, bucket: int) -> None:
        if not self.is_halfway:
            super()._send(bucket)
            return

        def keep_norms(rounded: Tensor) -> None:
            self._norms[bucket] = _block_norms(rounded)

        self._in_flight[bucket] = self._exchange.first_half(self._bucket(bucket), bucket, keep_norms)

    def _reopen(self, bucket: int) -> None:
        if self.is_halfway and bucket not in self._late:
            # Values whose mean over the ranks is the mean so far.
            own = self._exchange.own_part(self._bucket(bucket))
            total = own * self._exchange.world.size
            self._bucket(bucket).zero_()
            own.copy_(total)
        super()._reopen(bucket)

    def _bucket(self, bucket: int) -> Tensor:
        return cut(self.flat, self._layout.buckets[bucket])


def _block_norms(values: Tensor) -> Tensor:
    """One thread sums each, so the bits do not depend on how many threads there are."""
    norms: Tensor = torch.linalg.vector_norm(values.view(-1, ALIGNMENT), dim=1)
    return norms
