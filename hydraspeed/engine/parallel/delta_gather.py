"""`zero.delta_gather`: every rank has the old half weights, so an all-gather need carry only how they changed."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm import delta_codec
from hydraspeed.comm.delta_codec import Format
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import ranks_differ, signed


def gather_deltas(buckets: Mapping[int, tuple[Tensor, Tensor]], exchange: Exchange) -> dict[int, Wait]:
    """By number, and in the order in which they are to leave: all ranks' weights, and this rank's masters.

    Afterwards the weights are those masters, rounded, just as after a plain all-gather.
    """
    shards, deltas, figures = exchange.shards, {}, []
    for number, (weights, masters) in buckets.items():
        checksum, own = delta_codec.checksum(weights), weights.view(shards.size, -1)[shards.rank]
        old = own.view(torch.int16).clone()
        deltas[number] = torch.sub(own.copy_(masters).view(torch.int16), old, out=old)
        figures.append(torch.cat([checksum[None], delta_codec.count_escapes(old)]))
    formats = _agree_on_formats(figures, [len(each) for each in deltas.values()], exchange)
    return {
        number: _send(deltas.pop(number), levels, weights, number, exchange)
        if levels
        else shards.all_gather(weights, number)
        for (number, (weights, _)), levels in zip(buckets.items(), formats, strict=True)
    }


def _agree_on_formats(figures: list[Tensor], lengths: list[int], exchange: Exchange) -> list[Format | None]:
    """None for a bucket that travels whole. All ranks' messages have one size, as an all-gather needs."""
    if not figures or not exchange.accelerator.has_values(figures[0]):
        return [delta_codec.costliest_format(length) for length in lengths]
    # The only wait for the device.
    own = [(signed(checksum), escapes) for checksum, *escapes in torch.stack(figures).tolist()]
    agreed = exchange.world.agree(own)
    if any(ranks_differ(checksums) for checksums, _ in agreed):
        warnings.warn(
            "zero.delta_gather: the ranks did not all have the same weights. Those were sent whole, and agree "
            "again. If no code of yours writes to them on some ranks only, check the devices' memory.",
            stacklevel=1,
        )
    return [
        None if ranks_differ(checksums) else delta_codec.choose_format(length, escapes)
        for length, (checksums, escapes) in zip(lengths, agreed, strict=True)
    ]


def _send(deltas: Tensor, levels: Format, weights: Tensor, tag: int, exchange: Exchange) -> Wait:
    rank, rows = exchange.shards.rank, weights.view(torch.int16).view(exchange.shards.size, -1)

    def add(messages: Tensor) -> None:
        for others in (slice(0, rank), slice(rank + 1, len(rows))):
            if len(rows[others]):
                rows[others].view(-1).add_(delta_codec.decode(messages[others], levels))

    return exchange.shards.all_gather_encoded(delta_codec.encode(deltas, levels), add, tag)
