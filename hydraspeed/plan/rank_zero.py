"""One process as rank 0 of any cluster. No data moves, and every other rank is taken to be its twin."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hydraspeed.accelerator import HOST, Accelerator, Cuda, Form, Queue, Wait, pack_in_slabs
from hydraspeed.comm.transport import Transport
from hydraspeed.comm.world import World
from hydraspeed.plan.fakes import fake, is_fake
from hydraspeed.plan.forecast import Cluster
from hydraspeed.plan.live_bytes import LiveBytes
from hydraspeed.private.torch import start_fake_group, without_dispatch_modes

T = TypeVar("T")


class PlannedAccelerator(Accelerator):
    """It takes a GPU's or a CPU's decisions, on fake tensors. A CPU build of torch has those only for the CPU."""

    def __init__(self, is_gpu: bool) -> None:
        super().__init__(HOST)
        self.is_gpu, self.chunk_length = is_gpu, (Cuda if is_gpu else Accelerator).chunk_length
        self._stream = 0
        self.host = LiveBytes()

    def chunks(self, length: int) -> Iterator[slice]:
        """Work on chunks takes no memory beyond its working space, and would take most of a plan's time."""
        return iter(())

    def empty(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(length, dtype=dtype)

    def zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(length, dtype=dtype)

    def on_host(self, forms: Sequence[Form]) -> list[Tensor]:
        tensors = [fake(shape, dtype) for shape, dtype in forms]
        sizes = [each.nbytes for each in tensors]
        growth = sum(pack_in_slabs(sizes)[0]) / max(1, sum(sizes)) if self.is_gpu else 1
        for tensor, size in zip(tensors, sizes, strict=True):
            self.host.add(tensor.untyped_storage(), round(size * growth))
        return tensors

    def queue(self, most_at_once: int) -> Queue:
        # A CPU has from one to four threads at work, by how its link keeps up. Each has its own working space.
        streams = cycle([1] if self.is_gpu else [0, 1])

        def start(work: Callable[[], object]) -> Wait:
            self._stream = next(streams)
            work()
            self._stream = 0
            return lambda: None

        return start

    def stream(self) -> Hashable:
        return self._stream

    def has_values(self, tensor: Tensor) -> bool:
        return not (tensor.is_meta or is_fake(tensor))

    def computing(self) -> AbstractContextManager[object]:
        return without_dispatch_modes()


class PlannedWorld(World):
    def transport(self, group: dist.ProcessGroup, accelerator: Accelerator) -> Transport:
        return _SilentTransport(group)

    def split(self, partition: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
        return super().split(partition[:1], "fake")

    def sum(self, values: Sequence[float]) -> list[float]:
        return [float(value) * self.size for value in values]

    def max(self, values: Sequence[float]) -> list[float]:
        return list(map(float, values))

    def all_gather(self, values: Sequence[float]) -> list[list[float]]:
        return [self.max(values)] * self.size

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.size

    def broadcast_object(self, value: T, source: int = 0) -> T:
        return value

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Rank 0's values are its own."""


class _SilentTransport(Transport):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.peers = []  # They count in the bytes that are sent, but no loop need visit them.

    def all_reduce(self, values: Tensor) -> None:
        pass

    def reduce_scatter(self, rows: Tensor) -> None:
        pass

    def all_to_all(self, outgoing: Tensor, incoming: Tensor, tag: int) -> None:
        pass

    def start_all_gather(self, rows: Tensor, tag: int) -> list[dist.Work]:
        return []

    def maximum(self, values: Tensor) -> Tensor:
        return values


def join(cluster: Cluster) -> World:
    """Starts the default process group, which a task may use too."""
    everyone, accelerator = start_fake_group(cluster.ranks), PlannedAccelerator(cluster.on_gpu)
    return PlannedWorld(
        0, cluster.ranks, 0, cluster.ranks_per_node, accelerator, everyone, everyone, everyone, None
    )
