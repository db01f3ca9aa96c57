"""Stages 1 and 2: every rank holds the whole parameters, but updates only its slice of each bucket.

The weights lie in a flat buffer with the gradients' layout, so a step is a reduce-scatter, an update of
the slices and an all-gather: the traffic of stage 0, and no copy of the weights for each pass.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.implicit.wide_edits import take_shard_edits
from hydraspeed.engine.parallel.buckets import ScatteredBuckets
from hydraspeed.engine.parallel.flat_weights import FlatWeights
from hydraspeed.engine.parallel.layout import cut, overlap
from hydraspeed.engine.parallel.need import buckets_by_need, need_flags
from hydraspeed.engine.parallel.param_sync import is_viewed, view_count
from hydraspeed.engine.parallel.strategy import Reducer
from hydraspeed.engine.parallel.streamed import StreamedBuckets
from hydraspeed.engine.parameters import Entry, Shard
from hydraspeed.errors import TrainingError


class FlatShardReducer(Reducer):
    def __init__(
        self,
        entries: Sequence[Entry],
        weights: FlatWeights,
        exchange: Exchange,
        settings: EngineSettings,
    ) -> None:
        weights.settle()
        super().__init__(entries)
        self.reduces_every_pass = settings.stage == 2
        self._exchange = exchange
        self._weights, self._layout = weights, (layout := weights.layout)
        self._buckets = (
            StreamedBuckets(self.parameters, layout, exchange, self.hooks, settings.offload)
            if self.reduces_every_pass
            else ScatteredBuckets(self.parameters, layout, exchange, self.hooks)
        )
        # Where each shard's mean gradient arrives.
        self._gradients: dict[Shard, Tensor] = {}
        for entry, span, buckets in zip(entries, layout.spans, layout.buckets_of, strict=True):
            entry.shards = []
            for bucket in buckets:
                own = layout.slice_of(bucket, exchange.shards.rank)
                if shared := overlap(own, span):
                    shard = Shard(
                        shared.start - span.start, cut(weights.updated_slice(bucket), shared, own.start)
                    )
                    entry.shards.append(shard)
                    self._gradients[shard] = cut(self._buckets.own_slice(bucket), shared, own.start)
        self._overlaps, self._defers = settings.overlap, False
        self._order = buckets_by_need([0] * len(layout.buckets))
        self._own_views = view_count(weights.flat)

    @property
    def has_sent(self) -> bool:
        return self._buckets.has_sent

    def backward(self, loss: Tensor, last: bool, retain_graph: bool) -> None:
        sends = self.reduces_every_pass or (last and not self.has_sent)
        with self._buckets.sending_pass() if sends else nullcontext():
            loss.backward(retain_graph=retain_graph)
        if sends:
            self._exchange.free_buffers()

    def finish_sending(self) -> Flags:
        unfit = self._weights.copy_in()
        number = next((number for number, each in enumerate(self.parameters) if each is unfit), -1)
        return {
            **self._buckets.finish_sending(),
            "unfit": [number],
            "need": need_flags(self.entries, self._layout),
        }

    def assign_grads(self, agreed: Flags) -> None:
        if (number := agreed["unfit"][0]) >= 0:
            raise TrainingError(
                f"The parameter {self.entries[number].name} has been tied to another, resized or converted since "
                "initialize(), which ZeRO stages 1 and 2 cannot follow. Do that before initialize()."
            )
        self._buckets.settle(agreed)
        self._order = buckets_by_need(agreed["need"])
        for entry, used in zip(self.entries, agreed["used"], strict=True):
            entry.used = bool(used)
            entry.parameter.grad = None
            for shard in entry.shards or ():
                shard.grad = self._gradients[shard] if used else None

    def gather_grads(self) -> None:
        flat, rank = self._exchange.zeros(self._layout.length), self._exchange.shards.rank
        for bucket in range(len(self._layout.buckets)):
            cut(flat, self._layout.slice_of(bucket, rank)).copy_(self._buckets.own_slice(bucket))
        self._all_gather(flat)
        self.reset()
        for entry, span in zip(self.entries, self._layout.spans, strict=True):
            if entry.used:
                entry.parameter.grad = cut(flat, span).view(entry.parameter.shape).data

    def take_edits(self) -> None:
        self._weights.copy_in()
        if self._is_ahead():
            for entry in self.entries:
                take_shard_edits(entry)
        else:
            self._weights.take_edits(self._order)

    def _is_ahead(self) -> bool:
        return any(shard.shown is not None for shard in self._gradients)

    def begin_update(self) -> None:
        self.take_edits()
        self._defers = self._overlaps and not self._weights.mirrored
        self._defers &= not is_viewed(self._weights.flat, self._own_views)

    def refresh_weights(self) -> dict[Entry, Wait]:
        gathers = {
            bucket: self._exchange.shards.all_gather(self._weights.refreshed(bucket), bucket)
            for bucket in self._order
        }
        for shard in self._gradients:
            shard.shown = None
        defers, self._defers = self._defers, False

        def wait(buckets: Iterable[int]) -> None:
            for bucket in buckets:
                gathers[bucket]()

        if defers:
            return {
                entry: partial(wait, own)
                for entry, own in zip(self.entries, self._layout.buckets_of, strict=True)
            }
        wait(gathers)
        self._weights.copy_out()
        return {}

    def whole_copy(self, entry: Entry) -> Tensor:
        if not entry.has_half_weight:
            return super().whole_copy(entry)
        # Each value has one owner, and as bits a sum with zeros is exact.
        whole = self._exchange.zeros(entry.parameter.numel())
        for shard in entry.shards or ():
            whole[shard.start : shard.start + len(shard.weight)] = shard.weight
        self._exchange.shards.assemble(whole)
        return whole.view(entry.parameter.shape)

    def zero_grad(self) -> None:
        self._buckets.drop()
        self.clear_grads()

    def reset(self) -> None:
        self.clear_grads()
        self._buckets.reset()
        self._exchange.free_buffers()

    def _all_gather(self, flat: Tensor) -> None:
        buckets = enumerate(self._layout.buckets)
        for wait in [self._exchange.shards.all_gather(cut(flat, bucket), tag) for tag, bucket in buckets]:
            wait()
