"""Averaging a flat tensor over the ranks, in place and with the same bits on each."""

import threading
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, WIRE_DTYPES, Codec, align, codec_for, scratch_length
from hydraspeed.comm.link import DirectLink, Link
from hydraspeed.comm.team import Team
from hydraspeed.config.engine import EngineSettings


class Exchange(Protocol):
    """Lengths are multiples of ALIGNMENT × ranks. Exchanges that overlap in time have different tags."""

    lanes: int

    def average(self, values: Tensor, tag: int) -> None: ...

    def bytes_to_average(self, count: int) -> int:
        """What one rank sends for `count` values."""


class Workspace(threading.local):
    """Buffers that each thread keeps between exchanges: fresh ones cost more than the codec does."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def get(self, name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < length:
            buffer = self._buffers[name, dtype] = torch.empty(length, dtype=dtype, device=device)
        return buffer[:length]


class ScaledExchange:
    """Each rank sums one slice at full precision and shares the result.

    That is the traffic of a ring all-reduce, but a value is rounded twice however many ranks there are.
    """

    def __init__(self, link: Link, codec: Codec) -> None:
        self.lanes = link.lanes
        self._link = link
        self._codec = codec
        self._workspace = Workspace()

    def average(self, values: Tensor, tag: int) -> None:
        self.reduce_scatter(values, tag)
        self.all_gather(values, tag)

    def reduce_scatter(self, values: Tensor, tag: int) -> Tensor:
        """Put the mean in this rank's slice of `values`, and return that slice."""
        link, codec = self._link, self._codec
        slices = outgoing = values.view(link.size, -1)
        own, scratch = slices[link.rank], self._scratch(slices)
        if codec.dtype != values.dtype:
            outgoing = self._messages("outgoing", slices)
            for peer in link.peers:
                codec.encode(slices[peer], outgoing[peer], scratch)
        incoming = self._messages("incoming", slices)
        link.swap(outgoing, incoming, tag)
        for peer in link.peers:
            codec.add_decoded(incoming[peer], own, scratch)
        return own.div_(link.size)

    def all_gather(self, values: Tensor, tag: int) -> None:
        """Fill `values` with every rank's own slice."""
        link, codec = self._link, self._codec
        slices = values.view(link.size, -1)
        if codec.dtype == values.dtype:
            link.share(slices, tag)
            return
        messages = self._messages("incoming", slices)
        codec.encode(slices[link.rank], messages[link.rank], self._scratch(slices))
        link.share(messages, tag)
        # The own slice is decoded too: replicas must all see the rounded values.
        for message, target in zip(messages, slices, strict=True):
            codec.decode(message, target)

    def bytes_to_average(self, count: int) -> int:
        message = self._codec.message_length(count // self._link.size) * self._codec.dtype.itemsize
        return 2 * len(self._link.peers) * message

    def _messages(self, name: str, slices: Tensor) -> Tensor:
        ranks, count = slices.shape
        length = ranks * self._codec.message_length(count)
        return self._workspace.get(name, length, self._codec.dtype, slices.device).view(ranks, -1)

    def _scratch(self, slices: Tensor) -> Tensor:
        length = scratch_length(slices.shape[1], slices.device)
        return self._workspace.get("scratch", length, slices.dtype, slices.device)


class BackendExchange:
    """DeepSpeed's way: a plain cast, then the backend's all-reduce, which sums in the wire type."""

    lanes = 1

    def __init__(self, group: dist.ProcessGroup, dtype: torch.dtype, divide_first_by: float) -> None:
        self._group = group
        self._dtype = dtype
        self._divide_first_by = divide_first_by
        self._workspace = Workspace()

    def average(self, values: Tensor, tag: int) -> None:
        # Dividing before the cast saves values that are too large for the wire type.
        if self._divide_first_by != 1:
            values.div_(self._divide_first_by)
        if self._dtype == values.dtype:
            dist.all_reduce(values, group=self._group)
        else:
            message = self._workspace.get("message", len(values), self._dtype, values.device)
            dist.all_reduce(message.copy_(values), group=self._group)
            values.copy_(message)
        if self._divide_first_by != self._group.size():
            values.div_(self._group.size() / self._divide_first_by)

    def bytes_to_average(self, count: int) -> int:
        ranks = self._group.size()
        return 2 * (ranks - 1) * (count // ranks) * self._dtype.itemsize


def link_for(group: dist.ProcessGroup, device: torch.device) -> Link:
    return DirectLink(group) if device.type == "cpu" else Link(group)


def exchange_for(settings: EngineSettings, team: Team, dtype: torch.dtype, device: torch.device) -> Exchange:
    """The exchange that the settings ask for, for gradients of type `dtype`."""
    comm = settings.comm
    unrounded = comm.dtype == "auto" and settings.wire_type == "fp32"
    wire = dtype if unrounded else WIRE_DTYPES[settings.wire_type]
    if comm.algorithm == "allreduce" or (comm.algorithm == "auto" and wire == dtype):
        return BackendExchange(team.gradients, wire, team.size if comm.prescale else comm.predivide_factor)
    return ScaledExchange(link_for(team.gradients, device), codec_for(wire))


def bucket_length(settings: EngineSettings, ranks: int, dtype: torch.dtype) -> int:
    return align(max(1, int(settings.comm.bucket_mb * 2**20) // dtype.itemsize), ALIGNMENT * ranks)
