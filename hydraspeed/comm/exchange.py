"""Runs exchanges beside the backward pass, and keeps account of them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.comm import buffers
from hydraspeed.comm.algorithms import (
    Algorithm,
    ScaledAlgorithm,
    algorithm_for,
    bucket_length,
    transport_for,
    wire_dtype,
)
from hydraspeed.comm.clock import EXCHANGE_THREADS, Clock
from hydraspeed.comm.codec import Codec
from hydraspeed.comm.process_groups import set_sched_batch
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings

Wait = Callable[[], object]
_TAGS, _MOST_EXCHANGES = 1 << 20, 1 << 10
_numbers = itertools.count()


class AsyncExchange:
    """Starts exchanges in the order given: on threads for a CPU, and on a side stream for CUDA."""

    def __init__(
        self, settings: EngineSettings, world: World, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.world, self.dtype, self.device = world, dtype, device
        # One engine's weights may still be on their way while another's gradients leave.
        self.number = int(world.max([next(_numbers)])[0])
        self._first_tag = self.number % _MOST_EXCHANGES * _TAGS
        self._bucket_mb = settings.comm.bucket_mb
        self._algorithm = algorithm = algorithm_for(settings, world, dtype, device)
        self._transport = transport_for(world.gradient_group, device)
        self._exact = ScaledAlgorithm(self._transport, Codec(dtype))
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(
            algorithm.max_in_flight, thread_name_prefix=EXCHANGE_THREADS, initializer=set_sched_batch
        )
        self._rounds = world.size > 1 and wire_dtype(settings, dtype) != dtype
        self._audits: list[Tensor] | None = None
        # After one, the ranks are no longer at the same collective, so none may follow.
        self.failure: BaseException | None = None
        self.bytes_sent = 0
        self.clock = Clock(device)

    @property
    def needs_alignment(self) -> bool:
        return self._algorithm.needs_alignment

    def bucket_length(self, values: int) -> int:
        return bucket_length(self._bucket_mb, values, self.world.size, self.device, self.dtype.itemsize)

    def zeros(self, length: int) -> Tensor:
        """A buffer of the kind that is exchanged."""
        return buffers.zeros(length, self.dtype, self.device)

    def slices(self, length: int, on_host: bool) -> Tensor:
        """For this rank's slices of a buffer of that length."""
        if on_host and self.device.type == "cuda":
            return torch.zeros(length // self.world.size, dtype=self.dtype, device="cpu", pin_memory=True)
        return self.zeros(length // self.world.size)

    def all_reduce(self, values: Tensor, tag: int) -> Wait:
        """Start averaging. Nothing may touch `values` until the function that is returned has been called."""

        def all_reduce(algorithm: Algorithm, target: Tensor) -> Tensor:
            algorithm.all_reduce(target, self._first_tag + tag)
            return target

        self.bytes_sent += self._algorithm.bytes_to_all_reduce(len(values))
        return self._start(lambda: self._audited(all_reduce, values))

    def scatters_as_they_are(self, dtype: torch.dtype) -> bool:
        """Whether `reduce_scatter` also takes values of this half type, which then need no encoding."""
        return (
            isinstance(self._algorithm, ScaledAlgorithm)
            and self._algorithm.plain_type == dtype
            and not self.is_auditing
        )

    def reduce_scatter(self, values: Tensor, tag: int, keep: Callable[[Tensor], object] = id) -> Wait:
        """Likewise, but only this rank's slice gets the mean. `keep` is then called with it."""
        self.bytes_sent += self._algorithm.bytes_to_reduce_scatter(len(values))
        return self._start(
            lambda: keep(
                self._audited(lambda how, target: how.reduce_scatter(target, self._first_tag + tag), values)
            )
        )

    def reduce_scatter_now(self, values: Tensor) -> Tensor:
        """For a caller that would wait at once: on its own thread or stream. Returns this rank's slice."""
        self.bytes_sent += self._algorithm.bytes_to_reduce_scatter(len(values))
        with self.clock.phase("exchange"):
            return self._audited(lambda how, target: how.reduce_scatter(target, self._first_tag), values)

    def all_gather(self, weights: Tensor, tag: int) -> Wait:
        """Fill in the other ranks' slices. Weights travel in the type that they have."""
        rows = weights.view(self.world.size, -1)
        if self._stream is None:  # Nothing is computed, so no thread need stand by.
            return partial(self._wait_for, self.start_all_gather_now(rows))
        self.bytes_sent += (self.world.size - 1) * rows[0].nbytes
        return self._start(lambda: self._transport.all_gather(rows, self._first_tag + tag))

    def start_all_gather_now(self, rows: Tensor) -> list[dist.Work]:
        """From the caller's own thread or stream, and so in the caller's order."""
        self.bytes_sent += (self.world.size - 1) * rows[0].nbytes
        return self._transport.start_all_gather(rows, self._first_tag + _TAGS - 1)

    def _wait_for(self, works: list[dist.Work]) -> None:
        with self.clock.phase("exchange"):
            while works:
                works.pop().wait()

    def all_to_all(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Send each rank its flat tensors, unrounded, and wait until those from each have been filled in."""
        rank = self.world.rank
        for source, target in zip(outgoing[rank], incoming[rank], strict=True):
            if source.data_ptr() != target.data_ptr():
                target.copy_(source)
        if self.world.size == 1:
            return
        outgoing, incoming = ([*lists[:rank], (), *lists[rank + 1 :]] for lists in (outgoing, incoming))
        sent, received = ([sum(map(len, tensors)) for tensors in lists] for lists in (outgoing, incoming))
        message, answer = (
            torch.empty(sum(each), dtype=self.dtype, device=self.device) for each in (sent, received)
        )
        for source, part in _laid_out_in(message, outgoing):
            part.copy_(source)
        self.bytes_sent += message.nbytes
        with self.clock.phase("exchange"):
            dist.all_to_all_single(answer, message, received, sent, group=self.world.gradient_group)
        for target, part in _laid_out_in(answer, incoming):
            target.copy_(part)

    def free_buffers(self) -> None:
        """For stages whose point is memory. Nothing may be in flight."""
        self._algorithm.workspace.clear()

    @property
    def is_auditing(self) -> bool:
        return self._audits is not None

    def start_audit(self) -> None:
        """From here on, exchange at full precision too and compare, if the wire rounds. Every rank must call this."""
        self._audits = [] if self._rounds else None

    def finish_audit(self) -> float:
        """The L2 error of all that was averaged since `start_audit`, relative to the exact result.

        It is infinite if the wire overflowed, and NaN if the gradient was not finite to begin with.
        """
        audits, self._audits = self._audits, None
        self._exact.workspace.clear()
        error, exact = self.world.sum(torch.stack(audits).square().sum(dim=0).tolist() if audits else [0, 0])
        if not math.isfinite(exact):
            return math.nan
        return math.inf if math.isnan(error) else math.sqrt(error / exact) if exact else 0.0

    def _audited(self, operation: Callable[[Algorithm, Tensor], Tensor], values: Tensor) -> Tensor:
        if self._audits is None:
            return operation(self._algorithm, values)
        exact = operation(self._exact, values.clone())
        result = operation(self._algorithm, values)
        size = torch.linalg.vector_norm(exact, dtype=torch.float64)
        error = torch.linalg.vector_norm(exact.sub_(result), dtype=torch.float64)
        self._audits.append(torch.stack([error, size]))
        return result

    def _start(self, work: Callable[[], object]) -> Wait:
        with self._unless_failed():
            done = self._submit(self._unless_failed()(work))

        def wait() -> None:
            with self.clock.phase("exchange"):
                done()

        return wait

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        if self.failure is not None:
            raise self.failure
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def _submit(self, work: Callable[[], object]) -> Wait:
        if self._stream is None:
            # The pool would keep the work, and so its bucket, for a while after it has reported the end.
            handed_over = [work]
            return self._threads.submit(lambda: handed_over.pop()()).result
        device = self._stream.device
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            work()
        done = self._stream.record_event()
        return lambda: torch.cuda.current_stream(device).wait_event(done)


def _laid_out_in(flat: Tensor, lists: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    tensors = [tensor for own in lists for tensor in own]
    return zip(tensors, flat.split([len(tensor) for tensor in tensors]) if tensors else (), strict=True)
