"""Averaging a flat tensor over the ranks, in place and with the same bits on each."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from hydraspeed.accelerator import Accelerator
from hydraspeed.comm.codec import WIRE_DTYPES, BlockCodec, Codec, codec_for
from hydraspeed.comm.mesh import Axis
from hydraspeed.comm.transport import Transport
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings


class Workspace:
    """Buffers that are kept between exchanges, since fresh ones cost more than the codec does.

    Each stream or thread has its own: nothing orders its work against another's.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._buffers: dict[tuple[Hashable, str, torch.dtype], Tensor] = {}

    def get(self, name: str, length: int, dtype: torch.dtype) -> Tensor:
        key = self._accelerator.stream(), name, dtype
        buffer = self._buffers.get(key)
        if buffer is None or len(buffer) < length:
            buffer = self._buffers[key] = torch.empty(length, dtype=dtype, device=self._accelerator.device)
        return buffer[:length]

    def clear(self) -> None:
        self._buffers.clear()


class Algorithm(Protocol):
    """Lengths are multiples of the rank count. Exchanges that overlap in time have different tags."""

    max_in_flight: int
    # Whether a rank's slice, and each tensor in it, must start at a multiple of ALIGNMENT.
    needs_alignment: bool
    # The wire type, if `reduce_scatter` takes values in it as they are.
    plain_type: torch.dtype | None
    workspace: Workspace

    def all_reduce(self, values: Tensor, tag: int) -> Tensor:
        """Returns `values`."""

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        """Put the mean in this rank's slice of `values`, and return that slice."""

    def bytes_to_all_reduce(self, count: int) -> int:
        """What one rank sends for `count` values."""

    def bytes_to_reduce_scatter(self, count: int) -> int: ...


class ScaledAlgorithm:
    """Each rank sums one slice at full precision and shares the result.

    That is the traffic of a ring all-reduce, but a value is rounded twice however many ranks there are.
    """

    def __init__(self, transport: Transport, codec: Codec) -> None:
        self.max_in_flight = transport.max_in_flight
        self.needs_alignment = isinstance(codec, BlockCodec)
        self.plain_type = None if self.needs_alignment else codec.dtype
        self._transport = transport
        self._codec = codec
        self.workspace = Workspace(codec.accelerator)

    def all_reduce(self, values: Tensor, tag: int) -> Tensor:
        self.reduce_scatter(values, tag)
        return self.all_gather(values, tag)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        transport, codec = self._transport, self._codec
        slices = outgoing = values.view(transport.size, -1)
        own = slices[transport.rank]
        if own.element_size() < 4:  # Values that come in the wire type are summed in fp32 all the same.
            own = self.workspace.get("sum", len(own), torch.float32).copy_(own)
        scratch = self._scratch(own[None])
        if codec.dtype != values.dtype:
            outgoing = self._messages("outgoing", slices)
            for peer in transport.peers:
                codec.encode(slices[peer], outgoing[peer], scratch)
        incoming = self._messages("incoming", slices)
        transport.all_to_all(outgoing, incoming, tag)
        for peer in transport.peers:
            codec.add_decoded(incoming[peer], own, scratch)
        return own.div_(transport.size)

    def all_gather(self, values: Tensor, tag: int) -> Tensor:
        """Fill `values` with every rank's own slice."""
        transport, codec = self._transport, self._codec
        slices = values.view(transport.size, -1)
        if codec.dtype == values.dtype:
            transport.all_gather(slices, tag)
            return values
        messages = self._messages("incoming", slices)
        codec.encode(slices[transport.rank], messages[transport.rank], self._scratch(slices))
        transport.all_gather(messages, tag)
        # The own slice is decoded too: replicas must all see the rounded values.
        for rank in (transport.rank, *transport.peers):
            codec.decode(messages[rank], slices[rank])
        return values

    def bytes_to_all_reduce(self, count: int) -> int:
        return 2 * self.bytes_to_reduce_scatter(count)

    def bytes_to_reduce_scatter(self, count: int) -> int:
        message = self._codec.message_length(count // self._transport.size) * self._codec.dtype.itemsize
        return (self._transport.size - 1) * message

    def _messages(self, name: str, slices: Tensor) -> Tensor:
        ranks, count = slices.shape
        length = ranks * self._codec.message_length(count)
        return self.workspace.get(name, length, self._codec.dtype).view(ranks, -1)

    def _scratch(self, slices: Tensor) -> Tensor:
        length = min(slices.shape[1], self._codec.accelerator.chunk_length)
        return self.workspace.get("scratch", length, slices.dtype)


class TwoLevelAlgorithm:
    """Sums inside each node first, so that only one rank's worth of values leaves it, in the wire type.

    A single level would send every rank's values through the node's network card.
    """

    plain_type: torch.dtype | None = None

    def __init__(
        self, intra_node: Transport, inter_node: Transport, codec: Codec, dtype: torch.dtype
    ) -> None:
        self._intra_node = ScaledAlgorithm(intra_node, Codec(dtype, codec.accelerator))
        self._inter_node = ScaledAlgorithm(inter_node, codec)
        self._shape = inter_node.size, intra_node.size
        self._own = inter_node.rank, intra_node.rank
        self.max_in_flight = self._inter_node.max_in_flight
        self.needs_alignment = self._inter_node.needs_alignment
        self.workspace = self._intra_node.workspace = self._inter_node.workspace

    def all_reduce(self, values: Tensor, tag: int) -> Tensor:
        self._inter_node.all_reduce(self._intra_node.reduce_scatter(values, tag), tag)
        return self._intra_node.all_gather(values, tag)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        # Slices lie by node and then by local rank, and the two levels cut them the other way round.
        slices = values.view(*self._shape, -1)
        turned = self.workspace.get("turned", len(values), values.dtype)
        turned.view_as(slices.transpose(0, 1)).copy_(slices.transpose(0, 1))
        return slices[self._own].copy_(
            self._inter_node.reduce_scatter(self._intra_node.reduce_scatter(turned, tag), tag)
        )

    def bytes_to_all_reduce(self, count: int) -> int:
        return 2 * self.bytes_to_reduce_scatter(count)

    def bytes_to_reduce_scatter(self, count: int) -> int:
        return self._intra_node.bytes_to_reduce_scatter(count) + self._inter_node.bytes_to_reduce_scatter(
            count // self._shape[1]
        )


class BackendAlgorithm:
    """DeepSpeed's way: a plain cast, then the backend's collective, which sums in the wire type.

    It suits fabrics that reduce in the switch.
    """

    max_in_flight = 1
    needs_alignment = False
    plain_type: torch.dtype | None = None

    def __init__(self, transport: Transport, codec: Codec, divide_first_by: float, scatters: bool) -> None:
        self._transport = transport
        self._dtype = codec.dtype
        self._divide_first_by = divide_first_by
        self._scatters = scatters
        self.workspace = Workspace(codec.accelerator)

    def all_reduce(self, values: Tensor, tag: int) -> Tensor:
        self._transport.all_reduce(message := self._message(values))
        return self._finish(message, values)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        transport = self._transport
        rows = self._message(values).view(transport.size, -1)
        (transport.reduce_scatter if self._scatters else transport.all_reduce)(rows)
        return self._finish(rows[transport.rank], values.view_as(rows)[transport.rank])

    def bytes_to_all_reduce(self, count: int) -> int:
        ranks = self._transport.size
        return 2 * (ranks - 1) * (count // ranks) * self._dtype.itemsize

    def bytes_to_reduce_scatter(self, count: int) -> int:
        return self.bytes_to_all_reduce(count) // (1 + self._scatters)

    def _message(self, values: Tensor) -> Tensor:
        # Dividing before the cast saves values that are too large for the wire type.
        if self._divide_first_by != 1:
            values.div_(self._divide_first_by)
        if self._dtype == values.dtype:
            return values
        return self.workspace.get("message", len(values), self._dtype).copy_(values)

    def _finish(self, total: Tensor, values: Tensor) -> Tensor:
        if self._dtype != values.dtype:
            values.copy_(total)
        rest = self._transport.size / self._divide_first_by
        return values if rest == 1 else values.mul_(1 / rest)


def wire_dtype(settings: EngineSettings, dtype: torch.dtype) -> torch.dtype:
    """For gradients of type `dtype`."""
    unrounded = settings.comm.dtype == "auto" and settings.wire_type == "fp32"
    return dtype if unrounded else WIRE_DTYPES[settings.wire_type]


def algorithm_for(
    settings: EngineSettings, world: World, axis: Axis, dtype: torch.dtype, accelerator: Accelerator
) -> Algorithm:
    """The algorithm that the settings ask for, for gradients of type `dtype`."""
    comm, wire, transport = (
        settings.comm,
        wire_dtype(settings, dtype),
        world.transport(axis.group, accelerator),
    )
    # gloo's own reduce-scatter is slower than its all-reduce.
    has_nccl = world.accelerator.is_gpu
    backend_is_fastest = wire == dtype and (settings.stage == 0 or has_nccl)
    if comm.algorithm == "allreduce" or (comm.algorithm == "auto" and backend_is_fastest):
        divisor = axis.size if comm.prescale else comm.predivide_factor
        return BackendAlgorithm(transport, Codec(wire, accelerator), divisor, scatters=has_nccl)
    if axis.levels is None:
        return ScaledAlgorithm(transport, codec_for(wire, accelerator))
    intra_node, inter_node = (world.transport(group, accelerator) for group in axis.levels)
    return TwoLevelAlgorithm(intra_node, inter_node, codec_for(wire, accelerator), dtype)
