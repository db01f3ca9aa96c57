"""Where each parameter lies in one flat buffer, and how that buffer is cut into buckets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, align


class Layout:
    """Buckets have one length, the last aside, so a large parameter spans several.

    That bounds the exchange's working space, whatever the model.
    """

    def __init__(self, lengths: Sequence[int], bucket_length: int, ranks: int) -> None:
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

    def padding(self) -> Tensor:
        """The positions that belong to no parameter."""
        starts = [span.start for span in self.spans[1:]] + [self.length]
        gaps = [torch.arange(span.stop, start) for span, start in zip(self.spans, starts, strict=False)]
        return torch.cat(gaps) if gaps else torch.arange(0)


def cut(flat: Tensor, span: range) -> Tensor:
    return flat[span.start : span.stop]


def view_like(flat: Tensor, span: range, parameter: Tensor) -> Tensor:
    """A view with the parameter's own strides, which fused optimizers rely on."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return flat.as_strided(parameter.shape, strides, span.start)
