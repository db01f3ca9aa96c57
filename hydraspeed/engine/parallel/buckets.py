"""Dense gradients in flat buckets, which leave during a step's last backward pass.

Every rank sends every bucket once, in one order, so it never matters which parameters a rank has used or
when it gets round to sending.

A gradient is late if it arrives after its bucket has left. It is added to the mean, and `settle` has all
ranks average again. Say that two ranks have sent 2 and 4, so that both hold 3, and then 10 arrives on the
first. They now hold 13 and 3, whose mean is 8: just what sending 12 and 4 would have given.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from hydraspeed.accelerator import Wait
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags, ranks_differ, signed
from hydraspeed.engine.model.half_weights import accept_half_gradients
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.parallel.layout import Layout, Readiness, cut
from hydraspeed.engine.parallel.strategy import UNEVEN_ZERO_GRAD
from hydraspeed.errors import TrainingError


class Buckets:
    def __init__(
        self, parameters: Sequence[Tensor], layout: Layout, exchange: Exchange, hooks: Hooks
    ) -> None:
        self.flat = flat = exchange.zeros(layout.length)
        self._parameters = parameters
        self._layout = layout
        self._exchange = exchange
        # As of when each view was made: its address, and its parameter's strides.
        self._forms: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._views = [self._new_view(index) for index in range(len(parameters))]
        self._padding = layout.padding().to(flat.device)
        self._in_flight: dict[int, Wait] = {}
        self._expected: list[int] | None = None
        self._readiness: Readiness | None = None
        for index, parameter in enumerate(parameters):
            accept_half_gradients(parameter)
            hooks.before_accumulation(parameter, partial(self._before_arrival, index))
            hooks.after_accumulation(parameter, partial(self._after_arrival, index))
        self.reset()

    def reset(self) -> None:
        """Count nothing as sent. Every rank does so at the same point."""
        self.has_sent = False
        self._sent = 0
        self._late: set[int] = set()
        self._used = [parameter.grad is not None for parameter in self._parameters]
        self._dropped_after_sending = False

    @property
    def is_settled(self) -> bool:
        return (
            self.has_sent
            and self._sent == len(self._layout.buckets)
            and not self._in_flight
            and not self._late
        )

    @contextmanager
    def sending_pass(self) -> Iterator[None]:
        """Around the step's last backward pass. Afterwards `.grad` is the mean, and nothing is in flight."""
        self._begin()
        self._readiness = readiness = Readiness(self._layout, self._expected)
        try:
            yield
        finally:
            self._readiness = None
        self._expected = readiness.arrivals
        self._send_the_rest()

    def finish_sending(self) -> Flags:
        self._send_the_rest()
        for index in range(len(self._parameters)):
            if not self._holds_view(index):
                self._before_arrival(index)
                self._take_in(index)
        return {
            "used": self._used,
            "late": [bool(self._late)],
            "dropped": signed(self._dropped_after_sending),
        }

    def settle(self, agreed: Flags) -> None:
        """Make every `.grad` the mean over the ranks."""
        if ranks_differ(agreed["dropped"]):
            raise TrainingError(UNEVEN_ZERO_GRAD)
        if any(agreed["late"]):
            # All of them: whatever the user has done to such gradients may differ between the ranks.
            self.flat.index_fill_(0, self._padding, 0)
            for bucket in range(len(self._layout.buckets)):
                self._reopen(bucket)
                self._send(bucket)
            self._wait()

    def drop(self) -> None:
        """Get ready for `.grad` to be cleared in mid-step."""
        if self.has_sent:
            self._send_the_rest()
            self._dropped_after_sending = True

    def _holds_view(self, index: int) -> bool:
        """False if the script has cleared or replaced `.grad`, also through its `.data`."""
        parameter, view = self._parameters[index], self._views[index]
        if self._forms[index] != (view.data_ptr(), parameter.stride()):
            if parameter.grad is view:
                parameter.grad = view.clone()
            self._views[index] = view = self._new_view(index)
        return parameter.grad is view

    def _new_view(self, index: int) -> Tensor:
        parameter = self._parameters[index]
        view = self.flat.as_strided(
            parameter.shape, self._strides(parameter), self._layout.spans[index].start
        ).data
        self._forms[index] = view.data_ptr(), parameter.stride()
        return view

    @staticmethod
    def _strides(parameter: Tensor) -> tuple[int, ...]:
        """The parameter's own, which fused optimizers rely on."""
        return torch.empty_like(parameter, device="meta").stride()

    def _begin(self) -> None:
        if not self.has_sent:
            self.has_sent = True
            # The codec turns a whole block to NaN if one value is not finite, padding included.
            self.flat.index_fill_(0, self._padding, 0)

    def _before_arrival(self, index: int, gradients: object = None) -> None:
        for bucket in self._layout.buckets_of[index]:
            if bucket < self._sent:
                if wait := self._in_flight.pop(bucket, None):
                    wait()
                self._reopen(bucket)

    def _after_arrival(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        self._take_in(index)
        if self._readiness is not None:
            self._readiness.arrive(index)
            while self._readiness.is_complete(self._sent):
                self._send_next()

    def _take_in(self, index: int) -> None:
        """Make `.grad` a view of the flat buffer. The first gradient is copied, so no step has to zero it."""
        self._holds_view(index)
        parameter, view = self._parameters[index], self._views[index]
        gradient = parameter.grad
        self._used[index] = gradient is not None
        if gradient is None:
            view.zero_()
        elif gradient is not view:
            view.copy_(gradient.detach().to_dense())
        parameter.grad = view

    def _send_next(self) -> None:
        for index in self._layout.members[self._sent]:
            if not self._holds_view(index):
                self._before_arrival(index)
                self._take_in(index)
        self._send(self._sent)
        self._sent += 1

    def _send_the_rest(self) -> None:
        self._begin()
        while self._sent < len(self._layout.buckets):
            self._send_next()
        self._wait()

    def _send(self, bucket: int) -> None:
        self._in_flight[bucket] = self._exchange.everyone.all_reduce(
            cut(self.flat, self._layout.buckets[bucket]), bucket
        )

    def _reopen(self, bucket: int) -> None:
        self._late.add(bucket)

    def _wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop(next(iter(self._in_flight)))()


class ScatteredBuckets(Buckets):
    """Stage 1's: a rank gets the mean of only its own slice of each bucket."""

    @staticmethod
    def _strides(parameter: Tensor) -> tuple[int, ...]:
        """Those of the flat weights, whatever the parameter's own are."""
        return torch.empty(parameter.shape, device="meta").stride()

    def own_slice(self, bucket: int) -> Tensor:
        return cut(self.flat, self._layout.slice_of(bucket, self._exchange.shards.rank))

    def _send(self, bucket: int) -> None:
        self._in_flight[bucket] = self._exchange.shards.reduce_scatter(
            cut(self.flat, self._layout.buckets[bucket]), bucket
        )

    def _reopen(self, bucket: int) -> None:
        """Turn the bucket back into values whose mean over the ranks is the mean so far."""
        if bucket not in self._late:
            whole, own = (
                self._layout.buckets[bucket],
                self._layout.slice_of(bucket, self._exchange.shards.rank),
            )
            self.own_slice(bucket).mul_(self._exchange.shards.size)
            self.flat[whole.start : own.start] = self.flat[own.stop : whole.stop] = 0
        super()._reopen(bucket)
