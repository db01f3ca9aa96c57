"""The traffic of gradients and weights. It runs beside the passes, and is kept account of."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.accelerator import Accelerator, Wait
from hydraspeed.comm.algorithms import Algorithm, ScaledAlgorithm, algorithm_for, wire_dtype
from hydraspeed.comm.clock import Clock
from hydraspeed.comm.codec import ALIGNMENT, Codec, align
from hydraspeed.comm.mesh import Axis, mesh_of
from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings
from hydraspeed.errors import ConfigError

# Is given the part of the mean that a collective leaves on this rank.
Keep = Callable[[Tensor], object]
_TAGS, _MOST_EXCHANGES = 1 << 20, 1 << 10
_MOST_BUCKETS, _LARGEST_BUCKET_MB = 80, 512
_numbers = itertools.count()


def leave_in_place(mean: Tensor) -> None:
    pass


class Exchange:
    """What an engine's channels share: one queue, so that all ranks start their collectives in one order."""

    def __init__(
        self, settings: EngineSettings, world: World, dtype: torch.dtype, accelerator: Accelerator
    ) -> None:
        self.world, self.dtype, self.accelerator, self.device = world, dtype, accelerator, accelerator.device
        # One engine's weights may still be on their way while another's gradients leave.
        self.first_tag = int(world.max([next(_numbers)])[0]) % _MOST_EXCHANGES * _TAGS
        if settings.shard_size == "node" and not world.has_like_nodes():
            raise ConfigError("zero.shard_size=node needs the same number of consecutive ranks on each node.")
        self.mesh = mesh = mesh_of(world, settings.ranks_in_a_shard_group(world.size, world.local_size))
        self.everyone = Channel(self, mesh.everyone, settings)
        self.shards = Channel(self, mesh.shards, settings) if mesh.replicas else self.everyone
        self.replicas = Channel(self, mesh.replicas, settings) if mesh.replicas else None
        self._channels = {each for each in (self.everyone, self.shards, self.replicas) if each}
        self._bucket_mb = settings.comm.bucket_mb
        self._queue = accelerator.queue(self.everyone.algorithm.max_in_flight)
        self._rounds = world.size > 1 and wire_dtype(settings, dtype) != dtype
        # While the wire is audited: each collective's error, and the size of its exact result.
        self.audits: list[Tensor] | None = None
        # After one, the ranks are no longer at the same collective, so none may follow.
        self.failure: BaseException | None = None
        self.bytes_sent = 0
        self.clock = Clock(accelerator)

    def bucket_length(self, values: int) -> int:
        """For a buffer of that many values.

        Each bucket costs the host some launches, which bounds their number. Each is also a wait, before the first
        leaves and after the last arrives, which on a CPU's slow links bounds their size.
        """
        total_mb = values * self.dtype.itemsize / 2**20
        least_mb = 25 if self.accelerator.is_gpu else min(max(total_mb / 16, 1), 8)
        size_mb = self._bucket_mb or min(max(total_mb / _MOST_BUCKETS, least_mb), _LARGEST_BUCKET_MB)
        return align(max(1, int(size_mb * 2**20) // self.dtype.itemsize), ALIGNMENT * self.world.size)

    def zeros(self, length: int) -> Tensor:
        """A buffer of the kind that is exchanged."""
        return self.accelerator.zeros(length, self.dtype)

    def buffers(self, lengths: Sequence[int], on_host: bool) -> list[Tensor]:
        """Several, of zeros too."""
        if on_host and self.accelerator.is_gpu:
            return [each.zero_() for each in self.accelerator.on_host([([n], self.dtype) for n in lengths])]
        return list(self.zeros(sum(lengths)).split(list(lengths)))

    def sum_over_shards(self, values: Sequence[float]) -> list[float]:
        """For numbers that each rank has of its own shards. All get the first group's sums, so the same bits."""
        terms = self.world.all_gather(values)[: self.shards.size]
        return [sum(column) for column in zip(*terms, strict=True)]

    def free_buffers(self) -> None:
        """The channels' working space, for stages whose point is memory. Nothing may be in flight."""
        for channel in self._channels:
            channel.algorithm.workspace.clear()

    def close(self) -> None:
        """A pass that has failed leaves buckets in flight. On a GPU, their memory would be handed out meanwhile."""
        if self.accelerator.is_gpu:
            self._queue(lambda: None)()

    def start_audit(self) -> None:
        """From here on, exchange at full precision too and compare, if the wire rounds. Every rank must call this."""
        self.audits = [] if self._rounds else None

    def finish_audit(self) -> float:
        """The L2 error of all that was averaged since `start_audit`, relative to the exact result.

        It is infinite if the wire overflowed, and NaN if the gradient was not finite to begin with.
        """
        audits, self.audits = self.audits, None
        for channel in self._channels:
            channel.exact.workspace.clear()
        error, exact = self.world.sum(torch.stack(audits).square().sum(dim=0).tolist() if audits else [0, 0])
        if not math.isfinite(exact):
            return math.nan
        return math.inf if math.isnan(error) else math.sqrt(error / exact) if exact else 0.0

    def start(self, work: Callable[[], object]) -> Wait:
        with self._unless_failed():
            return partial(self.wait, [self._queue(self._unless_failed()(work))])

    def wait(self, waits: list[Wait]) -> None:
        with self.clock.phase("exchange"):
            while waits:
                waits.pop()()

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        if self.failure is not None:
            raise self.failure
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            raise


class Channel:
    """The collectives along one axis of the mesh. Nothing may touch their tensors until the wait has been called."""

    def __init__(self, exchange: Exchange, axis: Axis, settings: EngineSettings) -> None:
        self.rank, self.size = axis.rank, axis.size
        self._exchange, self._tag, accelerator = exchange, exchange.first_tag, exchange.accelerator
        self._transport = exchange.world.transport(axis.group, accelerator)
        self.exact = ScaledAlgorithm(self._transport, Codec(exchange.dtype, accelerator))
        self.algorithm: Algorithm = self.exact
        if axis.size > 1:  # Otherwise nothing is sent, so nothing is rounded.
            self.algorithm = algorithm_for(settings, exchange.world, axis, exchange.dtype, accelerator)

    def all_reduce(self, values: Tensor, tag: int, keep: Keep = leave_in_place) -> Wait:
        """Start averaging, in place."""
        self._exchange.bytes_sent += self.algorithm.bytes_to_all_reduce(len(values))
        average = partial(self._audited, lambda how, target: how.all_reduce(target, self._tag + tag), values)
        return self._exchange.start(lambda: keep(average()))

    def reduce_scatter(self, values: Tensor, tag: int, keep: Keep = leave_in_place) -> Wait:
        """Likewise, but only this rank's slice gets the mean."""
        scatter = self._scatter(values, tag)
        return self._exchange.start(lambda: keep(scatter()))

    def reduce_scatter_now(self, values: Tensor) -> Tensor:
        """For a caller that would wait at once: on its own thread or stream. Returns this rank's slice."""
        with self._exchange.clock.phase("exchange"):
            return self._scatter(values, 0)()

    def scatters_as_they_are(self, dtype: torch.dtype) -> bool:
        """Whether `reduce_scatter` also takes values of this half type, which then need no encoding."""
        return self.algorithm.plain_type == dtype and self._exchange.audits is None

    def all_gather(self, weights: Tensor, tag: int) -> Wait:
        """Fill in the other ranks' slices. Weights travel in the type that they have."""
        rows = weights.view(self.size, -1)
        if not self._exchange.accelerator.is_gpu:  # Nothing is computed, so no thread need stand by.
            return self.all_gather_here(rows)
        self._exchange.bytes_sent += (self.size - 1) * rows[0].nbytes
        return self._exchange.start(lambda: self._transport.all_gather(rows, self._tag + tag))

    def all_gather_encoded(self, message: Tensor, decode: Keep, tag: int) -> Wait:
        """`decode` gets every rank's message, as rows."""
        self._exchange.bytes_sent += (self.size - 1) * message.nbytes

        def gather() -> None:
            rows = message.expand(self.size, -1).contiguous()
            self._transport.all_gather(rows, self._tag + tag)
            decode(rows)

        wait = self._exchange.start(gather)
        # On a GPU, the message's memory must not be handed out until the other stream has read it.
        return lambda: (wait(), message)

    def all_gather_here(self, rows: Tensor) -> Wait:
        """From the caller's own thread or stream, and so in the caller's order."""
        self._exchange.bytes_sent += (self.size - 1) * rows[0].nbytes
        works = self._transport.start_all_gather(rows, self._tag + _TAGS - 1)
        return partial(self._exchange.wait, [work.wait for work in works])

    def assemble(self, whole: Tensor) -> None:
        """Each value is zero on all ranks but one. As bits, such a sum is exact."""
        self._transport.all_reduce(whole.view(torch.int32))

    def all_to_all(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> None:
        """Send each rank its flat tensors, unrounded, and wait until those from each have been filled in."""
        rank, exchange = self.rank, self._exchange
        for source, target in zip(outgoing[rank], incoming[rank], strict=True):
            if source.data_ptr() != target.data_ptr():
                target.copy_(source)
        if self.size == 1:
            return
        outgoing, incoming = ([*lists[:rank], (), *lists[rank + 1 :]] for lists in (outgoing, incoming))
        sent, received = ([sum(map(len, tensors)) for tensors in lists] for lists in (outgoing, incoming))
        message, answer = (
            torch.empty(sum(each), dtype=exchange.dtype, device=exchange.device) for each in (sent, received)
        )
        for source, part in _laid_out_in(message, outgoing):
            part.copy_(source)
        exchange.bytes_sent += message.nbytes
        with exchange.clock.phase("exchange"):
            dist.all_to_all_single(answer, message, received, sent, group=self._transport.group)
        for target, part in _laid_out_in(answer, incoming):
            target.copy_(part)

    def _scatter(self, values: Tensor, tag: int) -> Callable[[], Tensor]:
        self._exchange.bytes_sent += self.algorithm.bytes_to_reduce_scatter(len(values))
        return partial(self._audited, lambda how, target: how.reduce_scatter(target, self._tag + tag), values)

    def _audited(self, collective: Callable[[Algorithm, Tensor], Tensor], values: Tensor) -> Tensor:
        if (audits := self._exchange.audits) is None:
            return collective(self.algorithm, values)
        exact = collective(self.exact, values.clone())
        result = collective(self.algorithm, values)
        size = torch.linalg.vector_norm(exact, dtype=torch.float64)
        error = torch.linalg.vector_norm(exact.sub_(result), dtype=torch.float64)
        audits.append(torch.stack([error, size]))
        return result


def _laid_out_in(flat: Tensor, lists: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    tensors = [tensor for own in lists for tensor in own]
    return zip(tensors, flat.split([len(tensor) for tensor in tensors]) if tensors else (), strict=True)
