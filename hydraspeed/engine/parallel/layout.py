"""Where each parameter lies in one flat buffer, and how that buffer is cut into buckets."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, align
from hydraspeed.comm.exchange import Exchange


class Layout:
    """Buckets have one length, the last aside, so a large parameter spans several.

    That bounds the exchange's working space, whatever the model.
    """

    def __init__(self, lengths: Sequence[int], bucket_length: int, ranks: int) -> None:
        self.ranks = ranks
        self.spans: list[range] = []
        end = 0
        for length in lengths:
            self.spans.append(range(end, end + length))
            end += align(length)
        self.length = align(end, ALIGNMENT * ranks)
        self.buckets = [
            range(start, min(start + bucket_length, self.length))
            for start in range(0, self.length, bucket_length)
        ]
        self.buckets_of = [
            range(span.start // bucket_length, (span.stop - 1) // bucket_length + 1) if span else range(0)
            for span in self.spans
        ]
        self.members: list[list[int]] = [[] for _ in self.buckets]
        for index, buckets in enumerate(self.buckets_of):
            for bucket in buckets:
                self.members[bucket].append(index)

    @classmethod
    def of(cls, parameters: Sequence[Tensor], exchange: Exchange, ranks: int) -> Self:
        lengths = [parameter.numel() for parameter in parameters]
        return cls(lengths, exchange.bucket_length(sum(lengths)), ranks)

    def slice_of(self, bucket: int, rank: int) -> range:
        whole = self.buckets[bucket]
        length = len(whole) // self.ranks
        return whole[rank * length : (rank + 1) * length]

    def slice_lengths(self) -> list[int]:
        return [len(bucket) // self.ranks for bucket in self.buckets]

    def padding(self) -> list[Tensor]:
        """For each bucket, the positions in it that belong to no parameter."""
        starts = [span.start for span in self.spans[1:]] + [self.length]
        gaps = [range(span.stop, start) for span, start in zip(self.spans, starts, strict=False)]
        positions: list[list[int]] = [[] for _ in self.buckets]
        for gap in filter(None, gaps):
            bucket, start = divmod(gap.start, len(self.buckets[0]))
            positions[bucket] += range(start, start + len(gap))
        return [torch.tensor(each, dtype=torch.long) for each in positions]


class Readiness:
    """Guesses when a bucket is complete, from how often each gradient arrived in an earlier pass.

    A wrong guess costs time, never correctness. With nothing to go by, no bucket is complete.
    """

    def __init__(self, layout: Layout, expected: list[int] | None) -> None:
        self._layout = layout
        self._expected = expected or []
        self._awaited = (
            [sum(expected[index] for index in members) for members in layout.members] if expected else []
        )
        self.arrivals = [0] * len(layout.spans)

    def arrive(self, index: int) -> None:
        self.arrivals[index] += 1
        if self._expected and self.arrivals[index] <= self._expected[index]:
            for bucket in self._layout.buckets_of[index]:
                self._awaited[bucket] -= 1

    def is_complete(self, bucket: int) -> bool:
        return bucket < len(self._awaited) and self._awaited[bucket] == 0


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def cut(flat: Tensor, span: range, origin: int = 0) -> Tensor:
    """`origin` is the position at which `flat` starts."""
    return flat[span.start - origin : span.stop - origin]
