"""The bucket machine of stages 0 to 2: dense gradients leave in buckets, while the backward pass still runs.

In a round, every rank sends every bucket once, in one order, with whatever has arrived for it. So it never matters
which parameters a rank has used, or when it gets round to sending. What arrives later needs another round.

| Stage | A round in | Collective | Until then, the gradients lie in |
|---|---|---|---|
| 0 | the last pass | all-reduce | `FlatGradients` |
| 1 | the last pass | reduce-scatter | `FlatGradients` |
| 2 | every pass | reduce-scatter | `LooseGradients` |
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange, Keep, leave_in_place
from hydraspeed.comm.world import ranks_differ, signed
from hydraspeed.engine.model.half_weights import accept_half_gradients
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parallel.layout import Layout, Readiness, cut, overlap
from hydraspeed.errors import TrainingError

# Starts on a bucket's values and number.
Collective = Callable[[Tensor, int, Keep], Wait]
InFlight = dict[int, Wait]
# More packed buckets than this would only take memory.
_MOST_PACKED = 3
UNEVEN_ZERO_GRAD = (
    "Only some ranks called zero_grad() after their gradients had been averaged, so the step has no right "
    "result. Call it on all ranks at the same point."
)


class BucketFlags(NamedTuple):
    used: list[bool]
    needs_a_round: bool
    # After how many rounds zero_grad() was last called.
    dropped_at: list[int]


class Buckets:
    def __init__(
        self,
        gradients: "FlatGradients | LooseGradients",
        collective: Collective,
        exchange: Exchange,
        hooks: Hooks,
    ) -> None:
        self._gradients, self._collective, self._exchange = gradients, collective, exchange
        self._every_pass, self._layout = isinstance(gradients, LooseGradients), gradients.layout
        self._in_flight: InFlight = {}
        self._readiness: Readiness | None = None
        # By the round's number in its step, since a retained pass and the one after it reach other heads.
        self._expected: dict[int, list[int]] = {}
        for index, parameter in enumerate(gradients.parameters):
            accept_half_gradients(parameter)
            hooks.before_accumulation(parameter, partial(self._before_arrival, index))
            hooks.after_accumulation(parameter, partial(self._after_arrival, index))
        self.reset()

    def reset(self) -> None:
        """Count nothing as sent. Every rank does so at the same point."""
        self._in_round = False
        self._sent = self._rounds = self._dropped_at = 0
        self._gradients.reset()

    @property
    def has_sent(self) -> bool:
        return self._in_round or self._rounds > self._dropped_at

    @property
    def is_settled(self) -> bool:
        return self._rounds > 0 and not (self._in_round or self._gradients.is_behind)

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        """Afterwards nothing is in flight."""
        if not self._every_pass and (self._rounds or self._in_round or not last):
            yield
            return
        self._finish_round()
        self._begin_round(wanted=True)
        # Loose gradients must leave soon even in the first step, for their memory's sake.
        guess = [1] * len(self._layout.spans) if self._every_pass else None
        self._readiness = readiness = Readiness(self._layout, self._expected.get(self._rounds, guess))
        try:
            yield
        finally:
            self._readiness = None
        self._expected[self._rounds] = readiness.arrivals
        self._finish_round()

    def finish_sending(self) -> BucketFlags:
        self._finish_round()
        # A rank that has reached the step's end joins the others' rounds, so they need not make as many passes.
        while (self._every_pass or not self._rounds) and self._begin_round(self._gradients.has_unsent()):
            self._finish_round()
        needs_a_round = self._gradients.has_unsent()
        return BucketFlags(self._gradients.used, needs_a_round, signed(self._dropped_at))

    def settle(self, agreed: BucketFlags) -> None:
        """Afterwards this rank's part of each bucket is the mean of all that has accumulated."""
        if ranks_differ(agreed.dropped_at):
            raise TrainingError(UNEVEN_ZERO_GRAD)
        if agreed.needs_a_round:
            self._begin_round(wanted=True)
            self._finish_round()
        self._gradients.wait_for_means()

    def restore_grads(self) -> None:
        """After `settle`, a `.grad` that is None would pass for one that has been cleared."""
        if isinstance(self._gradients, FlatGradients):
            self._gradients.restore_views()

    def drop(self) -> None:
        """Get ready for `.grad` to be cleared in mid-step."""
        self._finish_round()
        self._dropped_at = self._rounds
        self._gradients.used = [False] * len(self._layout.spans)

    def _begin_round(self, wanted: bool) -> bool:
        """With one round in a step, all ranks know of it. With more, there is one whenever any rank wants it."""
        with self._exchange.clock.phase("exchange"):
            self._in_round = not self._every_pass or any(self._exchange.world.max([wanted]))
        self._sent = 0
        return self._in_round

    def _before_arrival(self, index: int, arriving: object) -> None:
        self._gradients.before_arrival(index, self._in_flight)

    def _after_arrival(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        self._gradients.after_arrival(index)
        if self._readiness is not None:
            self._readiness.arrive(index)
            while self._readiness.is_complete(self._sent):
                self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket, is_first = self._sent, self._rounds == self._dropped_at
        values, keep = self._gradients.pack(bucket, is_first, self._in_flight)
        self._in_flight[bucket] = self._collective(values, bucket, keep)
        self._sent += 1

    def _finish_round(self) -> None:
        if not self._in_round:
            return
        while self._sent < len(self._layout.buckets):
            self._send_next()
        while self._in_flight:
            self._in_flight.pop(next(iter(self._in_flight)))()
        self._gradients.after_round()
        self._in_round, self._rounds = False, self._rounds + 1


class FlatGradients:
    """Each `.grad` is a view of one buffer, whose buckets are reduced in place.

    A gradient is late if it arrives after its bucket has left. It is added to the mean, and another round averages
    again. Say that two ranks have sent 2 and 4, so that both hold 3, and then 10 arrives on the first. They now hold
    13 and 3, whose mean is 8: just what sending 12 and 4 would have given.
    """

    def __init__(
        self, parameters: Sequence[Tensor], layout: Layout, exchange: Exchange, rank: int | None
    ) -> None:
        """`rank` is this one's, if it gets the mean of only its own slice of each bucket."""
        self.parameters, self.layout, self._rank = parameters, layout, rank
        self._flat = exchange.zeros(layout.length)
        self._padding = [each.to(exchange.device) for each in layout.padding()]
        # As of when each view was made: its address, and its parameter's strides.
        self._forms: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._views = [self._new_view(index) for index in range(len(parameters))]

    def reset(self) -> None:
        self.used = [parameter.grad is not None for parameter in self.parameters]
        self._reduced: set[int] = set()

    @property
    def is_behind(self) -> bool:
        return len(self._reduced) < len(self.layout.buckets)

    def has_unsent(self) -> bool:
        if self._reduced:
            for index in range(len(self.parameters)):
                self._copy_in_if_replaced(index, {})
        return self.is_behind

    def restore_views(self) -> None:
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = view

    def mean_of(self, bucket: int) -> Tensor:
        return cut(self._flat, self.layout.slice_of(bucket, self._rank or 0))

    def before_arrival(self, index: int, in_flight: InFlight) -> None:
        for bucket in self.layout.buckets_of[index]:
            if wait := in_flight.pop(bucket, None):
                wait()
            self._reopen(bucket)

    def after_arrival(self, index: int) -> None:
        """Make `.grad` a view of the buffer. The first gradient is copied, so no step has to zero it."""
        self._holds_view(index)
        parameter, view = self.parameters[index], self._views[index]
        gradient = parameter.grad
        self.used[index] = gradient is not None
        if gradient is None:
            view.zero_()
        elif gradient is not view:
            view.copy_(gradient.detach().to_dense())
        parameter.grad = view

    def pack(self, bucket: int, is_first: bool, in_flight: InFlight) -> tuple[Tensor, Keep]:
        self._reopen(bucket)
        for index in self.layout.members[bucket]:
            self._copy_in_if_replaced(index, in_flight)
        self._reduced.add(bucket)
        values = cut(self._flat, self.layout.buckets[bucket])
        if len(padding := self._padding[bucket]):
            # The codec turns a whole block to NaN if one value is not finite, padding included.
            values.index_fill_(0, padding, 0)
        return values, leave_in_place

    def after_round(self) -> None:
        pass

    def wait_for_means(self) -> None:
        pass

    def _copy_in_if_replaced(self, index: int, in_flight: InFlight) -> None:
        if not self._holds_view(index):
            self.before_arrival(index, in_flight)
            self.after_arrival(index)

    def _reopen(self, bucket: int) -> None:
        """Turn the bucket back into values whose mean over the ranks is the mean so far."""
        if bucket in self._reduced and self._rank is not None:
            whole, own = self.layout.buckets[bucket], self.layout.slice_of(bucket, self._rank)
            self.mean_of(bucket).mul_(self.layout.ranks)
            self._flat[whole.start : own.start] = self._flat[own.stop : whole.stop] = 0
        self._reduced.discard(bucket)

    def _holds_view(self, index: int) -> bool:
        """False if `.grad` has been cleared or replaced, also through its `.data`."""
        parameter, view = self.parameters[index], self._views[index]
        if self._forms[index] != (view.data_ptr(), parameter.stride()):
            if parameter.grad is view:
                parameter.grad = view.clone()
            self._views[index] = view = self._new_view(index)
        return parameter.grad is view

    def _new_view(self, index: int) -> Tensor:
        parameter = self.parameters[index]
        # A fused optimizer needs the parameter's own strides, and a shard is a range of the flattened parameter.
        order = torch.preserve_format if self._rank is None else torch.contiguous_format
        strides = torch.empty_like(parameter, device="meta", memory_format=order).stride()
        view = self._flat.as_strided(parameter.shape, strides, self.layout.spans[index].start).data
        self._forms[index] = view.data_ptr(), parameter.stride()
        return view


class LooseGradients:
    """Each `.grad` is freed once it has been packed, and a rank keeps only the sum of its slices' means."""

    def __init__(
        self, parameters: Sequence[Tensor], layout: Layout, exchange: Exchange, on_host: bool
    ) -> None:
        self.parameters, self.layout, self._exchange, self._on_host = parameters, layout, exchange, on_host
        self._means = exchange.buffers(layout.slice_lengths(), on_host)
        # Flat gradients that span buckets, as they were when the first of those left.
        self._taken: dict[int, Tensor] = {}
        self._packed: dict[int, Tensor] = {}

    def reset(self) -> None:
        self.used = [False] * len(self.parameters)

    def has_unsent(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    is_behind = property(has_unsent)

    def mean_of(self, bucket: int) -> Tensor:
        return self._means[bucket]

    def before_arrival(self, index: int, in_flight: InFlight) -> None:
        """A second half gradient is added in fp32."""
        if (parameter := self.parameters[index]).element_size() == 2 and parameter.grad is not None:
            parameter.grad = parameter.grad.float()

    def after_arrival(self, index: int) -> None:
        pass

    def pack(self, bucket: int, is_first: bool, in_flight: InFlight) -> tuple[Tensor, Keep]:
        whole = self.layout.buckets[bucket]
        taken = ((index, self._take(index, bucket)) for index in self.layout.members[bucket])
        gradients = {index: each for index, each in taken if each is not None}
        self._packed[bucket] = buffer = self._free_buffer(
            {each.dtype for each in gradients.values()}, in_flight
        )
        filled = whole.start
        for index, gradient in gradients.items():
            shared = overlap(span := self.layout.spans[index], whole)
            if filled < shared.start:
                cut(buffer, range(filled, shared.start), whole.start).zero_()
            cut(buffer, shared, whole.start).copy_(cut(gradient, shared, span.start))
            filled = shared.stop
        if filled < whole.stop:
            cut(buffer, range(filled, whole.stop), whole.start).zero_()
        return buffer[: len(whole)], partial(_add_mean, self._means[bucket], is_first)

    def after_round(self) -> None:
        self._packed.clear()
        self._exchange.free_buffers()

    def wait_for_means(self) -> None:
        if self._on_host:
            self._exchange.accelerator.synchronize()

    def _free_buffer(self, types: set[torch.dtype], in_flight: InFlight) -> Tensor:
        """For gradients of these types. Those that have the wire's already are never widened."""
        exchange = self._exchange
        as_they_are = len(types) == 1 and exchange.shards.scatters_as_they_are(*types)
        dtype = next(iter(types)) if as_they_are else exchange.dtype
        if len(self._packed) >= _MOST_PACKED:
            in_flight.pop(oldest := next(iter(self._packed)))()
            if (buffer := self._packed.pop(oldest)).dtype == dtype:
                return buffer
        return exchange.accelerator.empty(len(self.layout.buckets[0]), dtype)

    def _take(self, index: int, bucket: int) -> Tensor | None:
        parameter, buckets = self.parameters[index], self.layout.buckets_of[index]
        if bucket == buckets[0] and parameter.grad is not None:
            self._taken[index], parameter.grad = parameter.grad.to_dense().reshape(-1), None
            self.used[index] = True
        return self._taken.pop(index, None) if bucket == buckets[-1] else self._taken.get(index)


def _add_mean(total: Tensor, is_first: bool, mean: Tensor) -> None:
    """A total in host memory goes by the device, so the host never waits."""
    if is_first:
        total.copy_(mean, non_blocking=True)
    elif total.device == mean.device:
        total.add_(mean)
    else:
        total.copy_(mean.add_(total.to(mean.device, non_blocking=True)), non_blocking=True)
