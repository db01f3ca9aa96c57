"""Our collectives, in the form that FSDP2 takes."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from hydraspeed.comm.codec import align
from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parallel.fsdp.lockstep import Collective, Lockstep
from hydraspeed.engine.parallel.fsdp.unit import Request, Unit, padded_length
from hydraspeed.engine.parallel.layout import Layout, cut
from hydraspeed.private.torch import local_values

# With zeros for unused parameters, ranks may use different ones. torch 2.11 cannot do that.
SENDS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def connect(
    unit: Unit, lockstep: Lockstep, exchange: Exchange, before_allocating: Callable[[], None]
) -> None:
    """The last argument is called on each stream that FSDP gathers or reduces on."""
    module = unit.module
    # Our reduce-scatter returns the mean, so FSDP must not divide.
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)
    if SENDS_UNUSED:
        module.set_reduce_scatter_unused_params(True, recurse=False)
    module.set_custom_all_gather(GatherWeights(unit, lockstep, exchange, before_allocating))
    module.set_custom_reduce_scatter(ScatterGradients(unit, lockstep, exchange, before_allocating))


def all_gather_whole(sharded: Tensor, exchange: Exchange) -> Tensor:
    """On the device. A DTensor's own `full_tensor` needs a collective that gloo lacks on CUDA."""
    shards, values = exchange.shards, local_values(sharded)
    rows = values.new_empty(shards.size, padded_length(sharded.shape, shards.size), device=exchange.device)
    rows[shards.rank, : len(values)] = values
    exchange.shards.all_gather_here(rows)()
    return rows.view(-1)[: sharded.numel()].view(sharded.shape)


def reduce_scatter_whole(gradient: Tensor, exchange: Exchange) -> Tensor:
    """The mean of this rank's rows, flattened and with padding after them."""
    shards, flat = exchange.shards, gradient.to_dense().reshape(-1)
    length = padded_length(gradient.shape, shards.size)
    rows = flat.new_zeros(shards.size, align(length), dtype=exchange.dtype)
    for row, values in zip(rows, flat.split(length), strict=False):
        row[: len(values)] = values
    return exchange.shards.reduce_scatter_now(rows.view(-1))


class _Collective:
    def __init__(
        self, unit: Unit, lockstep: Lockstep, exchange: Exchange, before_allocating: Callable[[], None]
    ) -> None:
        self._unit = unit
        self._lockstep = lockstep
        self._exchange = exchange
        self._before_allocating = before_allocating

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._before_allocating()
        return torch.empty(*size, dtype=dtype, device=device)


class GatherWeights(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Request:
        rows, exchange = output_tensor.view(group.size(), -1), self._exchange
        if rows[group.rank()].data_ptr() != input_tensor.data_ptr():
            rows[group.rank()].copy_(input_tensor)
        zeros = partial(torch.zeros, rows.shape, dtype=rows.dtype, device=rows.device)
        with exchange.clock.phase("exchange"):
            self._lockstep.before(
                Collective(
                    f"the weights of {self._unit.name}", lambda: exchange.shards.all_gather_here(zeros())()
                )
            )
            return Request(self._unit, exchange.shards.all_gather_here(rows))


class ScatterGradients(_Collective):
    """FSDP hands over one row for each rank, with each parameter's shard in turn and no sign of their ends."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Gradients that have the wire's type go into their buffer as they are. The mean comes out in fp32."""
        is_input, own = size[0] > sum(self._lengths()), self._unit.parameters[0].memory.dtype
        as_they_are = is_input and self._exchange.shards.scatters_as_they_are(own)
        return super().allocate(size, dtype=own if as_they_are else dtype, device=device)

    def _lengths(self) -> list[int]:
        return [
            padded_length(each.gathered.shape, self._exchange.shards.size)
            for each in self._unit.parameters
            if each.arrived or (SENDS_UNUSED and each.gathered.requires_grad)
        ]

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        lengths = self._lengths()
        for parameter in self._unit.parameters:
            parameter.arrived = False
        tensors = f"{len(lengths)} tensors, {zlib.crc32(repr(lengths).encode()):x}"
        exchange = self._exchange
        # So that no block of the codec spans two parameters.
        spans = (
            Layout(lengths, bucket_length=1 << 62, ranks=1)
            if exchange.shards.algorithm.needs_alignment
            else None
        )
        sent = len(input_tensor) if spans is None else spans.length * group.size()
        where = f"the gradients of {self._unit.name} ({tensors})"
        with exchange.clock.phase("exchange"):
            self._lockstep.before(
                Collective(where, lambda: exchange.shards.reduce_scatter_now(exchange.zeros(sent)))
            )
        if spans is None:
            output_tensor.copy_(self._exchange.shards.reduce_scatter_now(input_tensor))
            return
        rows = input_tensor.view(group.size(), -1)
        spaced = rows.new_zeros(group.size(), spans.length)
        for span, part in zip(spans.spans, rows.split(lengths, dim=1), strict=True):
            spaced[:, span.start : span.stop] = part
        own = self._exchange.shards.reduce_scatter_now(spaced.view(-1))
        torch.cat([cut(own, span) for span in spans.spans], out=output_tensor)
