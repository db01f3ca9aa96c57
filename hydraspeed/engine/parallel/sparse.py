"""Sparse gradients: the parameters stay replicated at every stage, and only the touched rows travel."""

from collections.abc import Sequence

from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.sparse import average_sparse
from hydraspeed.engine.parallel.strategy import Strategy
from hydraspeed.engine.parameters import Entry


class Sparse(Strategy):
    def __init__(self, entries: Sequence[Entry], exchange: Exchange) -> None:
        super().__init__(entries)
        self._exchange = exchange

    def finish_sending(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.parameters]

    def assign_grads(self, agreed: list[bool]) -> None:
        for entry, used in zip(self.entries, agreed, strict=True):
            entry.used = used
            if used:
                entry.parameter.grad = average_sparse(entry.parameter, self._exchange)
