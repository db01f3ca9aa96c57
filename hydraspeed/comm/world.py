"""The ranks of a job, and what they can agree on."""

import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from hydraspeed.accelerator import Accelerator, set_sched_batch
from hydraspeed.comm.transport import PointToPoint, Transport
from hydraspeed.errors import ConfigError, TrainingError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    accelerator: Accelerator
    # Groups of our own, so that the user's collectives can never pair up with ours.
    gradient_group: dist.ProcessGroup
    # Agreement goes over gloo, so that it costs NCCL no synchronisation.
    control_group: dist.ProcessGroup
    # For the thread that writes checkpoints.
    checkpoint_group: dist.ProcessGroup
    # Of each group, and of any that is made later.
    timeout: timedelta | None
    _places: list[str] = field(default_factory=list)

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    def transport(self, group: dist.ProcessGroup, accelerator: Accelerator) -> Transport:
        return Transport(group) if accelerator.is_gpu and group.size() > 1 else PointToPoint(group)

    def split(self, partition: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
        """New groups, by default of the gradients' kind. Every rank calls this, and gets its own."""
        backend = backend or dist.get_backend(self.gradient_group)
        with sched_batch_threads():
            return cast(
                dist.ProcessGroup, dist.new_subgroups_by_enumeration(partition, self.timeout, backend)[0]
            )

    def has_like_nodes(self) -> bool:
        """Whether each node has the same number of ranks, and those are consecutive."""
        is_in_place = self.rank % self.local_size == self.local_rank and not self.size % self.local_size
        *sizes, any_out_of_place = self.max([*signed(self.local_size), not is_in_place])
        return not (ranks_differ(sizes) or any_out_of_place)

    def have_bf16(self) -> bool:
        """Whether all ranks' devices do."""
        return not self.agree(not self.accelerator.has_bf16())

    @cached_property
    def _control(self) -> Transport:
        return self.transport(self.control_group, self.accelerator)

    def sum(self, values: Sequence[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1 and values:
            dist.all_reduce(total, group=self.control_group)
        return total.tolist()

    def sum_tensor(self, values: torch.Tensor) -> None:
        """In place, on the CPU."""
        if self.size > 1 and values.numel():
            dist.all_reduce(values, group=self.control_group)

    def max(self, values: Sequence[float]) -> list[float]:
        if self.size == 1 or not values:
            return [float(value) for value in values]
        return self._control.maximum(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def all_gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one message."""
        before, after = len(values) * self.rank, len(values) * (self.size - 1 - self.rank)
        flat = self.max([*[-math.inf] * before, *values, *[-math.inf] * after])
        return [flat[rank * len(values) :][: len(values)] for rank in range(self.size)]

    def agree(self, flags: T) -> T:
        """Each flag's maximum over the ranks, in one message.

        A flag is a bool or a small int. They may be nested in lists and tuples, alike on all ranks.
        """
        leaves: list[int] = []
        _map_flags(flags, leaves.append)
        maxima = iter(self.max(leaves))
        return cast(T, _map_flags(flags, lambda own: type(own)(next(maxima))))

    def barrier(self) -> None:
        self.max([0])

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control_group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on rank 0; and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.control_group)
        return values

    def all_arrive_within(self, seconds: float, place: str) -> bool:
        """Before a collective that a script may have begun on some ranks only. A `place` is used once."""
        store = dist.PrefixStore("rendezvous", self.control_group.get_group_store())
        deadline, pause = time.monotonic() + seconds, 1e-4
        arrived = store.add(place, 1)
        while arrived < self.size and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.05))
            arrived = store.add(place, 0)
        if arrived >= self.size and self.rank == 0:
            # All ranks have left the place before, so that a long run need not fill the store.
            while self._places:
                store.delete_key(self._places.pop())
            self._places.append(place)
        return arrived >= self.size

    def announce(self, place: str, count: int) -> None:
        """For `all_reach_within` on another rank. It waits for no answer."""
        if self.size > 1:
            self.control_group.get_group_store().set(f"{place}/{self.rank}", str(count))

    def all_reach_within(self, seconds: float, place: str, count: int) -> bool:
        """As `all_arrive_within`, where the others may have announced this count and be in the collective already."""
        self.announce(place, count)
        store, keys = self.control_group.get_group_store(), [f"{place}/{rank}" for rank in range(self.size)]
        deadline, pause = time.monotonic() + seconds, 1e-4
        while not store.check(keys) or min(map(int, store.multi_get(keys))) < count:
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(2 * pause, 0.05))
        return True

    def raise_on_all(self, work: Callable[[], T]) -> T:
        """For work without collectives. If it is refused on one rank, it is on all, so that none is left waiting."""
        results, refusal = [], None
        try:
            results.append(work())
        except (ConfigError, TrainingError) as error:
            refusal = error
        refusals = self.all_gather_object(refusal) if any(self.max([refusal is not None])) else []
        if refusal is not None:
            raise refusal
        for rank, other in enumerate(refusals):
            if other is not None:
                raise type(other)(f"On rank {rank}: {other}")
        return results[0]

    def require_same(
        self,
        facts: Mapping[str, Any],
        advice: str = "Every rank must pass the same.",
        error: type[Exception] = ConfigError,
    ) -> None:
        """Raise on all ranks if any has other facts than rank 0. The message names one, by its key."""
        if not ranks_differ(self.max(signed(zlib.crc32(repr(facts).encode())))):
            return
        first = self.broadcast_object(dict(facts))
        key = next((key for key in (*first, *facts) if first.get(key) != facts.get(key)), None)
        own = key and f"{key} is {first.get(key)} on rank 0, but {facts.get(key)} on rank {self.rank}"
        if difference := next(filter(None, self.all_gather_object(own)), None):
            raise error(f"The ranks do not agree: {difference}. {advice}")

    def broadcast_object(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self.control_group)
        return box[0]

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite the tensors with one rank's."""
        if self.size == 1:
            return
        for given in tensors:
            if given.layout != torch.strided:
                with torch.no_grad():
                    given.copy_(self.broadcast_object(given.cpu(), source))
                continue
            if not (tensor := given.data).numel():
                continue
            # A copy, since a backend holds on to its tensors for a while, and would pass for a user's reference.
            packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
            packed.view(tensor.shape).copy_(tensor)
            # As bytes, because the backends do not know every type that a buffer may have.
            group = self.control_group if packed.is_cpu else self.gradient_group
            dist.broadcast(packed.view(torch.uint8), src=source, group=group)
            with torch.inference_mode():  # A cache may have been made in that mode.
                tensor[unexpanded(tensor)] = packed.view(tensor.shape)[unexpanded(tensor)]
        # Here, where a supervisor knows the spinning for a wait, and not at the caller's next read.
        for accelerator in set(map(self.accelerator.of, tensors)):
            accelerator.synchronize()


def _map_flags(flags: Any, function: Callable[[int], object]) -> Any:
    if isinstance(flags, list | tuple):
        mapped = [function(each) if isinstance(each, int) else _map_flags(each, function) for each in flags]
        return getattr(flags, "_make", type(flags))(mapped)
    return None if flags is None else function(flags)


def unexpanded(tensor: torch.Tensor) -> tuple[slice, ...]:
    """The index of the part that has memory of its own. An expanded tensor cannot be written as a whole."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def signed(value: int) -> list[int]:
    """A flag whose maximum over the ranks shows whether they all had one value: see `ranks_differ`."""
    return [value, -value]


def ranks_differ(agreed: Sequence[float]) -> bool:
    return agreed[0] != -agreed[1]


@contextmanager
def sched_batch_threads() -> Iterator[None]:
    """Threads that start in here do not preempt others when they wake.

    gloo's socket thread spins on a lock that a sender holds. When all cores are busy and it has
    preempted that very sender, each message costs a whole time slice.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    set_sched_batch()
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
