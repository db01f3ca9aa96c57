"""Runs exchanges beside the backward pass, and keeps account of them."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hydraspeed.comm.codec import Codec
from hydraspeed.comm.exchange import Exchange, ScaledExchange, link_for
from hydraspeed.comm.team import Team, polite_threads

Wait = Callable[[], object]


class Courier:
    """Starts exchanges in the order given: on threads for a CPU, and on a side stream for CUDA."""

    def __init__(self, exchange: Exchange, team: Team, dtype: torch.dtype, device: torch.device) -> None:
        self._exchange = exchange
        self._exact = ScaledExchange(link_for(team.gradients, device), Codec(dtype))
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(exchange.lanes, thread_name_prefix="hydraspeed-exchange")
        self._audits: list[Tensor] | None = None
        self.bytes_sent = 0

    def average(self, values: Tensor, tag: int) -> Wait:
        """Start averaging. Nothing may touch `values` until the function that is returned has been called."""
        self.bytes_sent += self._exchange.bytes_to_average(len(values))
        average = self._exchange.average if self._audits is None else self._average_and_audit
        return self._start(lambda: average(values, tag))

    def start_audit(self) -> None:
        """From here on, exchange at full precision too and compare. Every rank must call this."""
        self._audits = []

    def finish_audit(self) -> float:
        """The L2 error of all that was averaged since `start_audit`, relative to the exact result.

        It is infinite if the wire overflowed, and NaN if the gradient was not finite to begin with.
        """
        audits, self._audits = self._audits, None
        if not audits:
            return 0.0
        # Sorted, since threads finish in any order and all ranks must get the same bits.
        error, exact = torch.stack(audits).square().sort(dim=0).values.sum(dim=0).tolist()
        if not math.isfinite(exact):
            return math.nan
        return math.inf if math.isnan(error) else math.sqrt(error / exact) if exact else 0.0

    def _average_and_audit(self, values: Tensor, tag: int) -> None:
        assert self._audits is not None
        exact = values.clone()
        self._exact.average(exact, tag)
        self._exchange.average(values, tag)
        size = torch.linalg.vector_norm(exact, dtype=torch.float64)
        error = torch.linalg.vector_norm(exact.sub_(values), dtype=torch.float64)
        self._audits.append(torch.stack([error, size]))

    def _start(self, work: Callable[[], None]) -> Wait:
        if self._stream is None:
            with polite_threads():
                return self._threads.submit(work).result
        device = self._stream.device
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            work()
        done = self._stream.record_event()
        return lambda: torch.cuda.current_stream(device).wait_event(done)
