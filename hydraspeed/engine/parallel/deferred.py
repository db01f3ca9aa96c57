"""Stage 0 on a narrow wire: the mean gradient is gathered, and applied, under the next forward pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from hydraspeed.comm.exchange import AsyncExchange, Wait
from hydraspeed.comm.world import Flags
from hydraspeed.config.batch import ceil_div
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.model.half_weights import take_edits
from hydraspeed.engine.optim.partial import PartialSteps
from hydraspeed.engine.parallel.halved import HalvedBuckets
from hydraspeed.engine.parallel.need import buckets_by_need, need_flags
from hydraspeed.engine.parallel.param_sync import is_viewed
from hydraspeed.engine.parallel.replicated import ReplicatedReducer
from hydraspeed.engine.parameters import Entry

# Each costs the host a call of the optimizer.
_MOST_PARTS = 16


class DeferringReducer(ReplicatedReducer):
    bucket_class = HalvedBuckets
    _buckets: HalvedBuckets

    def __init__(self, entries: Sequence[Entry], exchange: AsyncExchange, settings: EngineSettings) -> None:
        super().__init__(entries, exchange)
        self._exchange = exchange
        self._scales_the_loss = settings.precision == "fp16"
        self._order: list[int] = []
        self._had_late_gradients = False
        self._pending: dict[Entry, Wait] | None = None

    def finish_sending(self) -> Flags:
        return {**super().finish_sending(), "need": need_flags(self.entries, self._layout)}

    def assign_grads(self, agreed: Flags) -> None:
        super().assign_grads(agreed)
        self._order, self._had_late_gradients = buckets_by_need(agreed["need"]), any(agreed["late"])

    def complete_grads(self) -> None:
        self._buckets.complete()

    def gather_grads(self) -> None:
        # Without overlap, a script would have found the mean there, and its edits would not be sent again.
        stays_settled = self._buckets.is_halfway and not self._scales_the_loss
        self.complete_grads()
        if not stays_settled:
            super().gather_grads()

    def own_square_sum(self) -> float | None:
        return self._buckets.own_square_sum() if self._buckets.has_sent else None

    def begin_update(self, parts: PartialSteps | None) -> None:
        # Late gradients are rounded otherwise after one half than after both.
        self._buckets.stops_halfway = parts is not None and not self._had_late_gradients
        if parts is None or not self._buckets.is_halfway:
            self.complete_grads()
            super().begin_update(parts)
            return
        viewed = [entry for entry in self.entries if is_viewed(entry.parameter)]
        self._pending, gathers = {}, list[Wait]()
        for buckets, entries in self._parts():
            gathers += map(self._buckets.start_second_half, buckets)
            done = self._exchange.after(list(gathers), _update(entries, parts))
            self._pending |= dict.fromkeys(entries, done)
        for entry in viewed:
            self._pending[entry]()

    def refresh_weights(self) -> dict[Entry, Wait]:
        pending, self._pending = self._pending, None
        return super().refresh_weights() if pending is None else pending

    def _parts(self) -> list[tuple[list[int], list[Entry]]]:
        """Buckets to gather, and the parameters that are then complete."""
        length = ceil_div(len(self._order), _MOST_PARTS)
        part_of = {bucket: position // length for position, bucket in enumerate(self._order)}
        entries = defaultdict(list)
        for entry, buckets in zip(self.entries, self._layout.buckets_of, strict=True):
            entries[max(map(part_of.__getitem__, buckets), default=0)].append(entry)
        starts = range(0, len(self._order), length)
        return [(self._order[start : start + length], entries[start // length]) for start in starts]


def _update(entries: Sequence[Entry], parts: PartialSteps) -> Callable[[], None]:
    """Takes the gradients off the parameters, so that the optimizer's own step passes them over."""
    step = parts.prepare([(entry, entry.masters[0].tensor, entry.parameter.grad) for entry in entries])
    half = [entry for entry in entries if entry.has_half_weight]
    masters, weights = (
        [entry.masters[0].tensor.data for entry in half],
        [entry.parameter.data for entry in half],
    )
    for entry in entries:
        entry.parameter.grad = None

    def update() -> None:
        take_edits(masters, weights)
        step()
        for master, weight in zip(masters, weights, strict=True):
            weight.copy_(master)

    return update
