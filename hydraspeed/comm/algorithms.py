"""Averaging a flat tensor over the ranks, in place and with the same bits on each."""

import threading
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, WIRE_DTYPES, BlockCodec, Codec, align, codec_for, scratch_length
from hydraspeed.comm.transport import PointToPoint, Transport
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings

# torch 2.13 renamed it, and warns about the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_MOST_BUCKETS, _LARGEST_BUCKET_MB = 80, 512


class Workspace:
    """Buffers that each thread keeps between exchanges: fresh ones cost more than the codec does."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, str, torch.dtype], Tensor] = {}

    def get(self, name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = threading.get_ident() if device.type == "cpu" else 0, name, dtype
        buffer = self._buffers.get(key)
        if buffer is None or len(buffer) < length:
            buffer = self._buffers[key] = torch.empty(length, dtype=dtype, device=device)
        return buffer[:length]

    def clear(self) -> None:
        self._buffers.clear()


class Algorithm(Protocol):
    """Lengths are multiples of the rank count. Exchanges that overlap in time have different tags."""

    max_in_flight: int
    # Whether a rank's slice, and each tensor in it, must start at a multiple of ALIGNMENT.
    needs_alignment: bool
    workspace: Workspace

    def all_reduce(self, values: Tensor, tag: int) -> None: ...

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
        self._transport = transport
        self._codec = codec
        self.workspace = Workspace()

    def all_reduce(self, values: Tensor, tag: int) -> None:
        self.reduce_scatter(values, tag)
        self.all_gather(values, tag)

    @property
    def plain_type(self) -> torch.dtype | None:
        """The wire type, if a message is just the values in that type."""
        return None if self.needs_alignment else self._codec.dtype

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        transport, codec = self._transport, self._codec
        slices = outgoing = values.view(transport.size, -1)
        own = slices[transport.rank]
        if own.element_size() < 4:  # Values that come in the wire type are summed in fp32 all the same.
            own = self.workspace.get("sum", len(own), torch.float32, own.device).copy_(own)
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

    def all_gather(self, values: Tensor, tag: int) -> None:
        """Fill `values` with every rank's own slice."""
        transport, codec = self._transport, self._codec
        slices = values.view(transport.size, -1)
        if codec.dtype == values.dtype:
            transport.all_gather(slices, tag)
            return
        messages = self._messages("incoming", slices)
        codec.encode(slices[transport.rank], messages[transport.rank], self._scratch(slices))
        transport.all_gather(messages, tag)
        # The own slice is decoded too: replicas must all see the rounded values.
        for message, target in zip(messages, slices, strict=True):
            codec.decode(message, target)

    def bytes_to_all_reduce(self, count: int) -> int:
        return 2 * self.bytes_to_reduce_scatter(count)

    def bytes_to_reduce_scatter(self, count: int) -> int:
        message = self._codec.message_length(count // self._transport.size) * self._codec.dtype.itemsize
        return len(self._transport.peers) * message

    def _messages(self, name: str, slices: Tensor) -> Tensor:
        ranks, count = slices.shape
        length = ranks * self._codec.message_length(count)
        return self.workspace.get(name, length, self._codec.dtype, slices.device).view(ranks, -1)

    def _scratch(self, slices: Tensor) -> Tensor:
        length = scratch_length(slices.shape[1], slices.device)
        return self.workspace.get("scratch", length, slices.dtype, slices.device)


class TwoLevelAlgorithm:
    """Sums inside each node first, so that only one rank's worth of values leaves it, in the wire type.

    A single level would send every rank's values through the node's network card.
    """

    def __init__(
        self, intra_node: Transport, inter_node: Transport, codec: Codec, dtype: torch.dtype
    ) -> None:
        self._intra_node = ScaledAlgorithm(intra_node, Codec(dtype))
        self._inter_node = ScaledAlgorithm(inter_node, codec)
        self._shape = inter_node.size, intra_node.size
        self._own = inter_node.rank, intra_node.rank
        self.max_in_flight = self._inter_node.max_in_flight
        self.needs_alignment = self._inter_node.needs_alignment
        self.workspace = self._intra_node.workspace = self._inter_node.workspace

    def all_reduce(self, values: Tensor, tag: int) -> None:
        self._inter_node.all_reduce(self._intra_node.reduce_scatter(values, tag), tag)
        self._intra_node.all_gather(values, tag)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        # Slices lie by node and then by local rank, and the two levels cut them the other way round.
        slices = values.view(*self._shape, -1)
        turned = self.workspace.get("turned", len(values), values.dtype, values.device)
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
    """DeepSpeed's way: a plain cast, then the backend's collective, which sums in the wire type."""

    max_in_flight = 1
    needs_alignment = False

    def __init__(self, group: dist.ProcessGroup, dtype: torch.dtype, divide_first_by: float) -> None:
        self._group = group
        self._dtype = dtype
        self._divide_first_by = divide_first_by
        # gloo's own reduce-scatter is slower than its all-reduce.
        self._scatters = dist.get_backend(group) == "nccl"
        self.workspace = Workspace()

    def all_reduce(self, values: Tensor, tag: int) -> None:
        message = self._message(values)
        dist.all_reduce(message, group=self._group)
        self._finish(message, values)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        message = self._message(values)
        total, own = (each.view(self._group.size(), -1)[self._group.rank()] for each in (message, values))
        if self._scatters:
            _reduce_scatter(total, message, group=self._group)
        else:
            dist.all_reduce(message, group=self._group)
        return self._finish(total, own)

    def bytes_to_all_reduce(self, count: int) -> int:
        ranks = self._group.size()
        return 2 * (ranks - 1) * (count // ranks) * self._dtype.itemsize

    def bytes_to_reduce_scatter(self, count: int) -> int:
        return self.bytes_to_all_reduce(count) // (1 + self._scatters)

    def _message(self, values: Tensor) -> Tensor:
        # Dividing before the cast saves values that are too large for the wire type.
        if self._divide_first_by != 1:
            values.div_(self._divide_first_by)
        if self._dtype == values.dtype:
            return values
        return self.workspace.get("message", len(values), self._dtype, values.device).copy_(values)

    def _finish(self, total: Tensor, values: Tensor) -> Tensor:
        if self._dtype != values.dtype:
            values.copy_(total)
        rest = self._group.size() / self._divide_first_by
        return values if rest == 1 else values.mul_(1 / rest)


def transport_for(group: dist.ProcessGroup, device: torch.device) -> Transport:
    return PointToPoint(group) if device.type == "cpu" else Transport(group)


def wire_dtype(settings: EngineSettings, dtype: torch.dtype) -> torch.dtype:
    """For gradients of type `dtype`."""
    unrounded = settings.comm.dtype == "auto" and settings.wire_type == "fp32"
    return dtype if unrounded else WIRE_DTYPES[settings.wire_type]


def algorithm_for(
    settings: EngineSettings, world: World, dtype: torch.dtype, device: torch.device
) -> Algorithm:
    """The algorithm that the settings ask for, for gradients of type `dtype`."""
    if world.size == 1:  # Nothing is sent, so nothing is rounded.
        return ScaledAlgorithm(PointToPoint(world.gradient_group), Codec(dtype))
    comm, wire = settings.comm, wire_dtype(settings, dtype)
    backend_is_fastest = wire == dtype and (settings.stage == 0 or world.device.type == "cuda")
    if comm.algorithm == "allreduce" or (comm.algorithm == "auto" and backend_is_fastest):
        return BackendAlgorithm(
            world.gradient_group, wire, world.size if comm.prescale else comm.predivide_factor
        )
    codec = codec_for(wire, fused=device.type == "cuda")
    if world.node_groups is None:
        return ScaledAlgorithm(transport_for(world.gradient_group, device), codec)
    intra_node, inter_node = (transport_for(group, device) for group in world.node_groups)
    return TwoLevelAlgorithm(intra_node, inter_node, codec, dtype)


def bucket_length(
    bucket_mb: float | None, values: int, ranks: int, device: torch.device, itemsize: int
) -> int:
    """For a buffer of that many values.

    Each bucket costs the host some launches, which bounds their number. Each is also a wait, before the first
    leaves and after the last arrives, which on a CPU's slow links bounds their size.
    """
    total_mb = values * itemsize / 2**20
    least_mb = min(max(total_mb / 16, 1), 8) if device.type == "cpu" else 25
    size_mb = bucket_mb or min(max(total_mb / _MOST_BUCKETS, least_mb), _LARGEST_BUCKET_MB)
    return align(max(1, int(size_mb * 2**20) // itemsize), ALIGNMENT * ranks)
