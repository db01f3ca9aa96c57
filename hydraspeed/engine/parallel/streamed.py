"""Stage 2's gradients: each backward pass sends them off bucket by bucket, and a rank keeps only its slices.

In a round, every rank sends every bucket once, with whatever has arrived for it. What arrives later waits
in `.grad` for the next round. A rank that has reached `step()` joins the others' rounds with nothing, so
ranks need not make the same number of passes.
"""

from collections import deque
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
from hydraspeed.engine.parallel.layout import Layout, Readiness, cut, overlap
from hydraspeed.engine.parallel.strategy import UNEVEN_ZERO_GRAD
from hydraspeed.errors import TrainingError

# More buckets than this in flight would only take memory.
_IN_FLIGHT = 3


class StreamedBuckets:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        layout: Layout,
        exchange: Exchange,
        hooks: Hooks,
        offload: bool,
    ) -> None:
        self._parameters = parameters
        self._layout = layout
        self._on_host = offload
        self._slices = exchange.buffers(layout.slice_lengths(), offload)
        self._exchange = exchange
        self._world = exchange.world
        self._in_flight: deque[tuple[Wait, Tensor]] = deque()
        self._taken: dict[int, Tensor] = {}
        self._sent = 0
        self._readiness: Readiness | None = None
        # By the pass's number in its step, since a retained pass and the one after it reach other heads.
        self._expected: dict[int, list[int]] = {}
        for index, parameter in enumerate(parameters):
            if accept_half_gradients(parameter):
                hooks.before_accumulation(parameter, partial(_widen_gradient, parameter))
            hooks.after_accumulation(parameter, partial(self._after_arrival, index))
        self.reset()

    def reset(self) -> None:
        self._in_round = False
        self._rounds = self._dropped_at = 0
        self._used = [False] * len(self._parameters)

    @property
    def has_sent(self) -> bool:
        return self._in_round or self._rounds > self._dropped_at

    def own_slice(self, bucket: int) -> Tensor:
        return self._slices[bucket]

    @contextmanager
    def sending_pass(self) -> Iterator[None]:
        self._finish_round()
        self._call_round(wanted=True)
        readiness = Readiness(self._layout, self._expected.get(self._rounds, [1] * len(self._parameters)))
        self._readiness = readiness
        try:
            yield
        finally:
            self._readiness = None
        self._expected[self._rounds] = readiness.arrivals
        self._finish_round()

    def finish_sending(self) -> Flags:
        self._finish_round()
        while self._call_round(wanted=any(parameter.grad is not None for parameter in self._parameters)):
            self._finish_round()
        return {"used": self._used, "dropped": signed(self._dropped_at)}

    def settle(self, agreed: Flags) -> None:
        if ranks_differ(agreed["dropped"]):
            raise TrainingError(UNEVEN_ZERO_GRAD)
        if self._on_host:
            self._exchange.accelerator.synchronize()

    def drop(self) -> None:
        self._finish_round()
        self._dropped_at = self._rounds
        self._used = [False] * len(self._parameters)

    def _call_round(self, wanted: bool) -> bool:
        """Begin a round if any rank wants one."""
        with self._exchange.clock.phase("exchange"):
            self._in_round = any(self._world.max([wanted]))
        self._sent = 0
        return self._in_round

    def _after_arrival(self, index: int, parameter: Tensor) -> None:
        if self._readiness is not None and parameter.grad is not None:
            self._readiness.arrive(index)
            while self._readiness.is_complete(self._sent):
                self._send_next()

    def _finish_round(self) -> None:
        if not self._in_round:
            return
        while self._sent < len(self._layout.buckets):
            self._send_next()
        while self._in_flight:
            self._in_flight.popleft()[0]()
        self._exchange.free_buffers()
        self._in_round = False
        self._rounds += 1

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket, layout = self._sent, self._layout
        whole = layout.buckets[bucket]
        gradients = {
            index: each for index in layout.members[bucket] if (each := self._take(index, bucket)) is not None
        }
        buffer, filled = self._free_buffer({each.dtype for each in gradients.values()}), whole.start
        for index, gradient in gradients.items():
            span = layout.spans[index]
            shared = overlap(span, whole)
            if filled < shared.start:
                cut(buffer, range(filled, shared.start), whole.start).zero_()
            cut(buffer, shared, whole.start).copy_(cut(gradient, shared, span.start))
            filled = shared.stop
        if filled < whole.stop:
            cut(buffer, range(filled, whole.stop), whole.start).zero_()
        keep = partial(_keep, self.own_slice(bucket), is_first=self._rounds == self._dropped_at)
        self._in_flight.append(
            (self._exchange.shards.reduce_scatter(buffer[: len(whole)], bucket, keep), buffer)
        )
        self._sent += 1

    def _free_buffer(self, types: set[torch.dtype]) -> Tensor:
        """For gradients of these types. Those that have the wire's already are never widened."""
        exchange = self._exchange
        dtype = (
            next(iter(types))
            if len(types) == 1 and exchange.shards.scatters_as_they_are(*types)
            else exchange.dtype
        )
        if len(self._in_flight) >= _IN_FLIGHT:
            wait, buffer = self._in_flight.popleft()
            wait()
            if buffer.dtype == dtype:
                return buffer
        return exchange.accelerator.empty(len(self._layout.buckets[0]), dtype)

    def _take(self, index: int, bucket: int) -> Tensor | None:
        """The flat gradient, as it was when its first bucket left. It is freed with its last."""
        parameter, buckets = self._parameters[index], self._layout.buckets_of[index]
        if bucket == buckets[0] and parameter.grad is not None:
            self._taken[index], parameter.grad = parameter.grad.to_dense().reshape(-1), None
            self._used[index] = True
        return self._taken.pop(index, None) if bucket == buckets[-1] else self._taken.get(index)


def _widen_gradient(parameter: Tensor, arriving: object) -> None:
    """A second one is added in fp32."""
    if parameter.grad is not None:
        parameter.grad = parameter.grad.float()


def _keep(total: Tensor, mean: Tensor, is_first: bool) -> None:
    """Add a round's mean to the step's total. One in host memory goes by the device, so the host never waits."""
    if is_first:
        total.copy_(mean, non_blocking=True)
    elif total.device == mean.device:
        total.add_(mean)
    else:
        total.copy_(mean.add_(total.to(mean.device, non_blocking=True)), non_blocking=True)
