"""How values become a message in the wire type, and back."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hydraspeed.accelerator import Accelerator

# Tensors start at multiples of this many values, so that no block spans two of them.
ALIGNMENT = 256
WIRE_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}


def align(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


class Codec:
    """A plain cast, for types that have fp32's range. Lengths are multiples of ALIGNMENT.

    `scratch` is working space in the values' own type, as long as they are or as the accelerator's chunks.
    """

    def __init__(self, dtype: torch.dtype, accelerator: Accelerator) -> None:
        self.dtype, self.accelerator = dtype, accelerator

    def message_length(self, count: int) -> int:
        return count

    def encode(self, values: Tensor, message: Tensor, scratch: Tensor) -> None:
        message.copy_(values)

    def decode(self, message: Tensor, values: Tensor) -> None:
        values.copy_(message)

    def add_decoded(self, message: Tensor, values: Tensor, scratch: Tensor) -> None:
        if message.dtype == values.dtype or self.accelerator.is_gpu:
            values.add_(message)
            return
        # On a CPU, adding across types would allocate a converted copy of the whole message.
        for chunk in self.accelerator.chunks(len(values)):
            target = values[chunk]
            target.add_(scratch[: len(target)].copy_(message[chunk]))


class BlockCodec(Codec):
    """Scales each block so that its largest magnitude becomes `top`, so nothing overflows or vanishes.

    A message is the scaled values, then one fp32 scale for each block. A block with a value that is
    not finite gets such a scale, and so decodes to values that are not finite either.
    """

    def __init__(self, dtype: torch.dtype, accelerator: Accelerator, block: int, top: float) -> None:
        super().__init__(dtype, accelerator)
        self._block = block
        self._top = top

    def message_length(self, count: int) -> int:
        return count + count // self._block * (torch.float32.itemsize // self.dtype.itemsize)

    def encode(self, values: Tensor, message: Tensor, scratch: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            work = scratch[: blocks.numel()].view_as(blocks)
            self._set_scales(torch.abs(blocks, out=work).amax(dim=1, keepdim=True), scales)
            torch.div(blocks, scales, out=work)
            payload.copy_(work if self.dtype.is_floating_point else work.round_())

    def decode(self, message: Tensor, values: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            blocks.copy_(payload).mul_(scales)

    def add_decoded(self, message: Tensor, values: Tensor, scratch: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            blocks.addcmul_(scratch[: blocks.numel()].view_as(blocks).copy_(payload), scales)

    def _set_scales(self, largest: Tensor, scales: Tensor) -> None:
        torch.div(largest, self._top, out=scales).clamp_(min=torch.finfo(torch.float32).tiny)

    def _chunks(self, values: Tensor, message: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        count, block = len(values), self._block
        blocks, payload = values.view(-1, block), message[:count].view(-1, block)
        scales = message[count:].view(torch.float32).view(-1, 1)
        for chunk in self.accelerator.chunks(count):
            rows = slice(chunk.start // block, chunk.stop // block)
            yield blocks[rows], payload[rows], scales[rows]


class FusedBlockCodec(BlockCodec):
    """The same messages in fewer passes, for CUDA, whose kernels convert types as they read and write."""

    def encode(self, values: Tensor, message: Tensor, scratch: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            self._set_scales(torch.linalg.vector_norm(blocks, math.inf, dim=1, keepdim=True), scales)
            if self.dtype.is_floating_point:
                torch.div(blocks, scales, out=payload)
            else:
                payload.copy_(
                    torch.div(blocks, scales, out=scratch[: blocks.numel()].view_as(blocks)).round_()
                )

    def decode(self, message: Tensor, values: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            torch.mul(payload, scales, out=blocks)

    def add_decoded(self, message: Tensor, values: Tensor, scratch: Tensor) -> None:
        for blocks, payload, scales in self._chunks(values, message):
            blocks.addcmul_(payload, scales)


def codec_for(dtype: torch.dtype, accelerator: Accelerator) -> Codec:
    scaled = FusedBlockCodec if accelerator.is_gpu else BlockCodec
    if dtype == torch.int8:
        # Short blocks, since 8 bits leave no room for a large value among small ones.
        return scaled(dtype, accelerator, block=64, top=127)
    if dtype == torch.float16:
        # A power of two at the top of fp16's range leaves the most room for a block's small values.
        return scaled(dtype, accelerator, block=ALIGNMENT, top=2.0**15)
    return Codec(dtype, accelerator)
