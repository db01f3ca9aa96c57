"""The whole of a weight or a gradient that lies in shards. Every rank makes each call."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parallel.fsdp.strategy import FullySharded
from hydraspeed.engine.parameters import Entry, ParameterTable


class WholeWeights:
    def __init__(self, table: ParameterTable, exchange: Exchange, fsdp: FullySharded | None) -> None:
        self._table, self._exchange, self._fsdp = table, exchange, fsdp

    def __getitem__(self, parameter: Tensor) -> Tensor:
        """A copy, on the device."""
        entry = self._table[parameter]
        if self._fsdp and entry.is_dtensor:
            return self._fsdp.read(entry)
        if entry.has_half_weight and entry.shards is not None:
            return _assemble(entry, ((shard.start, shard.weight) for shard in entry.shards), self._exchange)
        return (entry.masters[0].tensor if entry.has_half_weight else entry.parameter).detach().clone()

    @torch.no_grad()
    def __setitem__(self, parameter: Tensor, values: Tensor) -> None:
        """All ranks give the same."""
        entry = self._table[parameter]
        if self._fsdp and entry.is_dtensor:
            self._fsdp.write(entry, values)
            return
        entry.parameter.copy_(values)
        if entry.has_half_weight:
            entry.set_unrounded(values)


def whole_gradient(entry: Entry, exchange: Exchange) -> Tensor | None:
    if not entry.used or entry.shards is None:
        return entry.parameter.grad if entry.used else None
    return _assemble(
        entry, ((each.start, each.grad) for each in entry.shards if each.grad is not None), exchange
    )


def _assemble(entry: Entry, parts: Iterable[tuple[int, Tensor]], exchange: Exchange) -> Tensor:
    whole = exchange.zeros(entry.parameter.numel())
    for start, values in parts:
        whole[start : start + len(values)].copy_(values)
    exchange.shards.assemble(whole)
    return whole.view(entry.parameter.shape)
