"""Stage 0: every rank holds the whole parameters, and their gradients are all-reduced once in a step."""

from collections.abc import Sequence

from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parallel.buckets import BucketFlags, Buckets, FlatGradients
from hydraspeed.engine.parallel.layout import Layout
from hydraspeed.engine.parallel.strategy import Bucketed
from hydraspeed.engine.parameters import Entry


class Replicated(Bucketed):
    def __init__(self, entries: Sequence[Entry], exchange: Exchange) -> None:
        super().__init__(entries)
        layout = Layout.of(self.parameters, exchange, exchange.everyone.size)
        gradients = FlatGradients(self.parameters, layout, exchange, rank=None)
        self._buckets = Buckets(gradients, exchange.everyone.all_reduce, exchange, self.hooks)

    @property
    def grads_are_the_mean(self) -> bool:
        return self._buckets.is_settled

    def finish_sending(self) -> BucketFlags:
        return self._buckets.finish_sending()

    def assign_grads(self, agreed: BucketFlags) -> None:
        self._buckets.settle(agreed)
        for entry, used in zip(self.entries, agreed.used, strict=True):
            entry.used = used
            if not used:  # So that weight decay and momentum leave it alone, as in one process.
                entry.parameter.grad = None

    def gather_grads(self) -> None:
        self._buckets.reset()
