"""Stages 1 and 2: every rank holds the whole parameters, but updates only its slice of each bucket.

The weights lie in a flat buffer with the gradients' layout, so a step is a reduce-scatter, an update of
the slices and an all-gather: the traffic of stage 0, and no copy of the weights for each pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.model.half_weights import narrow
from hydraspeed.engine.parallel.buckets import BucketFlags, Buckets, FlatGradients, LooseGradients
from hydraspeed.engine.parallel.delta_gather import gather_deltas
from hydraspeed.engine.parallel.layout import Layout, cut, overlap
from hydraspeed.engine.parallel.strategy import Bucketed
from hydraspeed.engine.parameters import Entry, Shard


class ShardFlags(NamedTuple):
    buckets: BucketFlags
    # For each bucket, how soon after the last update one of its weights was read: the sooner, the higher.
    urgency: list[int]


class Sharded(Bucketed):
    def __init__(self, entries: Sequence[Entry], exchange: Exchange, settings: EngineSettings) -> None:
        """Without values. Each parameter is then taken in with `adopt`, and after the last comes `attach`."""
        super().__init__(entries)
        self.reduces_every_pass, self._exchange, self._settings = settings.stage == 2, exchange, settings
        self._layout = layout = Layout.of(self.parameters, exchange, exchange.shards.size)
        dtype = WIRE_DTYPES[settings.precision] if settings.half_weights else exchange.dtype
        self._weights = exchange.accelerator.zeros(layout.length, dtype)
        spans = zip(self.parameters, layout.spans, strict=True)
        self._views = {parameter: cut(self._weights, span).view(parameter.shape) for parameter, span in spans}
        self._unadopted = {parameter: index for index, parameter in enumerate(self.parameters)}
        # Buckets lie in the order of the backward pass, so until more is known the last is gathered first.
        self._order = list(reversed(range(len(layout.buckets))))
        # This rank's slice of each bucket: as passes read it, and as the optimizer updates it.
        self._own = [
            cut(self._weights, layout.slice_of(each, exchange.shards.rank)) for each in self._order[::-1]
        ]
        self._unrounded = self._own
        if settings.half_weights:
            self._unrounded = exchange.buffers(layout.slice_lengths(), on_host=settings.offload)

    def adopt(self, parameter: Tensor) -> None:
        if (index := self._unadopted.pop(parameter, None)) is None:
            return
        view, entry = self._views[parameter].copy_(parameter.detach()), self.entries[index]
        entry.shards = [
            Shard(start, self._unrounded[bucket][part]) for bucket, start, part in self._parts(index)
        ]
        if self._settings.half_weights:
            entry.set_unrounded(parameter.detach())
        if parameter.dtype == view.dtype:
            parameter.data = view
        else:
            narrow(parameter, view)

    def attach(self) -> None:
        for parameter in list(self._unadopted):
            self.adopt(parameter)
        exchange, place = self._exchange, (self.parameters, self._layout, self._exchange)
        self._gradients = (
            LooseGradients(*place, on_host=self._settings.offload)
            if self.reduces_every_pass
            else FlatGradients(*place, exchange.shards.rank)
        )
        self._buckets = Buckets(self._gradients, exchange.shards.reduce_scatter, exchange, self.hooks)
        # Where each shard's mean gradient arrives.
        self._means = {
            shard: self._gradients.mean_of(bucket)[part]
            for index, entry in enumerate(self.entries)
            for shard, (bucket, _, part) in zip(entry.shards or (), self._parts(index), strict=True)
        }

    def finish_sending(self) -> ShardFlags:
        never, entries = 1 << 40, self.entries  # Flags travel as floats, which must hold it.
        first_uses = (
            min([never, *(entries[each].first_use for each in own)]) for own in self._layout.members
        )
        return ShardFlags(self._buckets.finish_sending(), [-each for each in first_uses])

    def assign_grads(self, agreed: ShardFlags) -> None:
        self._buckets.settle(agreed.buckets)
        self._exchange.free_buffers()
        self._order.sort(key=lambda bucket: (agreed.urgency[bucket], bucket), reverse=True)
        for entry, used in zip(self.entries, agreed.buckets.used, strict=True):
            entry.used, entry.parameter.grad = used, None
            for shard in entry.shards or ():
                shard.grad = self._means[shard] if used else None

    def gather_grads(self) -> None:
        layout, shards = self._layout, self._exchange.shards
        flat = self._exchange.zeros(layout.length)
        for bucket in self._order:
            cut(flat, layout.slice_of(bucket, shards.rank)).copy_(self._gradients.mean_of(bucket))
        for wait in [shards.all_gather(cut(flat, layout.buckets[bucket]), bucket) for bucket in self._order]:
            wait()
        self.reset()
        for entry, span in zip(self.entries, layout.spans, strict=True):
            if entry.used:
                entry.parameter.grad = cut(flat, span).view(entry.parameter.shape).data

    def refresh_weights(self) -> dict[Entry, Wait]:
        gathers = self._gather_weights()

        def wait(buckets: Iterable[int]) -> None:
            for bucket in buckets:
                gathers[bucket]()

        return {
            entry: partial(wait, own)
            for entry, own in zip(self.entries, self._layout.buckets_of, strict=True)
        }

    def _gather_weights(self) -> dict[int, Wait]:
        shards = self._exchange.shards
        weights = {bucket: cut(self._weights, self._layout.buckets[bucket]) for bucket in self._order}
        if self._settings.delta_gather and shards.size > 1:
            return gather_deltas(
                {n: (each, self._unrounded[n]) for n, each in weights.items()}, self._exchange
            )
        gathers = {}
        for bucket, each in weights.items():
            if self._settings.half_weights:
                self._own[bucket].copy_(self._unrounded[bucket])  # This rounds.
            gathers[bucket] = shards.all_gather(each, bucket)
        return gathers

    def _parts(self, index: int) -> Iterator[tuple[int, int, slice]]:
        """This rank's of a parameter: its bucket, its start in the parameter, and its place in the rank's slice."""
        span = self._layout.spans[index]
        for bucket in self._layout.buckets_of[index]:
            own = self._layout.slice_of(bucket, self._exchange.shards.rank)
            if shared := overlap(own, span):
                yield (
                    bucket,
                    shared.start - span.start,
                    slice(shared.start - own.start, shared.stop - own.start),
                )
