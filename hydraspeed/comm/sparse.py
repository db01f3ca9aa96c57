"""Averaging a gradient of which each rank has touched a few rows.

The ranks agree on the union of their rows, and average those rows as a small dense tensor. So every
wire option acts as it does on dense gradients, and the values never cost more than dense ones would.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.comm.codec import ALIGNMENT, align
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import World


def as_rows(gradient: Tensor | None, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows that a gradient touches, and their values."""
    if gradient is None:
        return parameter.new_empty(0, dtype=torch.long), parameter.new_empty(0, *parameter.shape[1:])
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        # An embedding that is tied to a dense layer.
        return torch.arange(len(parameter), device=parameter.device), gradient.detach().to_dense()
    coalesced = gradient.detach().coalesce()
    return coalesced.indices()[0], coalesced.values()


def from_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


def average_sparse(parameter: Tensor, exchange: Exchange) -> Tensor:
    """The mean of the ranks' `parameter.grad`, coalesced. A rank may have none."""
    world = exchange.world
    rows, values = as_rows(parameter.grad, parameter)
    union, index_bytes = _union(rows.cpu(), len(parameter), world)
    exchange.bytes_sent += index_bytes
    union = union.to(rows.device)
    shape = (len(union), *parameter.shape[1:])
    padded = values.new_zeros(align(math.prod(shape), ALIGNMENT * world.size))
    mean = padded[: math.prod(shape)].view(shape).index_copy_(0, torch.searchsorted(union, rows), values)
    if len(padded):
        buckets = padded.split(exchange.bucket_length(parameter.numel()))
        for wait in [exchange.everyone.all_reduce(bucket, tag) for tag, bucket in enumerate(buckets)]:
            wait()
    return from_rows(union, mean, parameter.shape)


def _union(rows: Tensor, row_count: int, world: World) -> tuple[Tensor, int]:
    """The sorted rows that any rank has touched, and the bytes that this rank sent to learn them."""
    most = int(world.max([len(rows)])[0])
    if most == 0:
        return rows, 0
    index_type = torch.int32 if row_count < 2**31 else torch.int64
    as_lists = (world.size - 1) * most * index_type.itemsize
    as_mask = 2 * (world.size - 1) * row_count // world.size
    if as_mask < as_lists:
        touched = rows.new_zeros(row_count, dtype=torch.uint8).index_fill_(0, rows, 1)
        dist.all_reduce(touched, dist.ReduceOp.MAX, group=world.control_group)
        return touched.nonzero()[:, 0], as_mask
    own = rows.new_full((most,), -1, dtype=index_type)
    own[: len(rows)] = rows
    everyone = own.new_empty(world.size, most)
    dist.all_gather(list(everyone), own, group=world.control_group)
    return everyone[everyone >= 0].unique().long(), as_lists
