"""Stage 0: every rank holds the whole parameters, and their gradients are all-reduced once in a step."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor

from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags
from hydraspeed.engine.parallel.buckets import Buckets
from hydraspeed.engine.parallel.layout import Layout
from hydraspeed.engine.parallel.strategy import Reducer
from hydraspeed.engine.parameters import Entry


class ReplicatedReducer(Reducer):
    def __init__(self, entries: Sequence[Entry], exchange: Exchange) -> None:
        super().__init__(entries)
        self._layout = Layout.of(self.parameters, exchange, exchange.everyone.size)
        self._buckets = Buckets(self.parameters, self._layout, exchange, self.hooks)

    @property
    def has_sent(self) -> bool:
        return self._buckets.has_sent

    @property
    def grads_are_the_mean(self) -> bool:
        return self._buckets.is_settled

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        with self._buckets.sending_pass() if last and not self._buckets.has_sent else nullcontext():
            loss.backward(retain_graph=retain_graph)

    def finish_sending(self) -> Flags:
        return self._buckets.finish_sending()

    def assign_grads(self, agreed: Flags) -> None:
        self._buckets.settle(agreed)
        for entry, used in zip(self.entries, agreed["used"], strict=True):
            entry.used = bool(used)
            if not used:  # So that weight decay and momentum leave it alone, as in one process.
                entry.parameter.grad = None

    def gather_grads(self) -> None:
        self._buckets.reset()

    def zero_grad(self) -> None:
        self._buckets.drop()
        self.clear_grads()

    def reset(self) -> None:
        self.clear_grads()
        self._buckets.reset()
