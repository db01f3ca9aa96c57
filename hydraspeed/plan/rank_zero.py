"""One process as rank 0 of any cluster. No data moves, and every other rank is taken to be its twin."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any, TypeVar, cast
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch import Tensor
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from hydraspeed.comm import algorithms, buffers, codec, exchange
from hydraspeed.comm.transport import Transport
from hydraspeed.comm.world import World
from hydraspeed.engine.model import half_weights
from hydraspeed.engine.optim import norm, probe
from hydraspeed.engine.optim import optimizer as sharded
from hydraspeed.engine.parallel.fsdp import lockstep
from hydraspeed.plan.fakes import is_fake, moved
from hydraspeed.plan.forecast import Cluster

T = TypeVar("T")
# An owner, one of its attributes, and what takes that one's place.
Patch = tuple[Any, str, Any]
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")


class TwinWorld(World):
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


class _Unvisited(list[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(())


class _SilentTransport(Transport):
    """Its peers count in the bytes that are sent, but no loop visits them."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.peers = _Unvisited(self.peers)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor, tag: int) -> None:
        pass

    def all_gather(self, rows: Tensor, tag: int) -> None:
        pass


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def join(cluster: Cluster) -> World:
    """Starts the default process group, which a task may use too."""
    size, per_node = cluster.ranks, cluster.ranks_per_node
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    everyone = cast(dist.ProcessGroup, dist.group.WORLD)
    levels: Any = None
    if 1 < per_node < size:
        levels = dist.new_group(list(range(per_node))), dist.new_group(list(range(0, size, per_node)))
    return TwinWorld(0, size, 0, per_node, _CPU, everyone, everyone, everyone, None, levels)


def engine_patches(world: World, on_gpu: bool) -> list[Patch]:
    # A CPU has from one to four, by how its link keeps up.
    threads = _Threads(1 if on_gpu else 2)
    return [
        # Fake tensors exist only on this thread, and cannot lie in pages of their own.
        (exchange.AsyncExchange, "_submit", threads.submit),
        (algorithms, "threading", threads),
        (buffers, "_huge_pages", _nothing),
        (lockstep, "new_group", lambda *_: world.control_group),
        (lockstep, "all_reduce_max", lambda values, group: values),
        (sharded, "find_obstacle", _on_real_tensors(probe.find_obstacle)),
        # These allocate nothing, and would take most of the time: they run once for each peer or chunk.
        (algorithms, "PointToPoint", _SilentTransport),
        (algorithms, "Transport", _SilentTransport),
        (algorithms, "_reduce_scatter", _nothing),
        *(
            (kind, name, _nothing)
            for kind in (codec.Codec, codec.BlockCodec, codec.FusedBlockCodec)
            for name in ("encode", "decode", "add_decoded")
        ),
        (norm, "_CHUNK", 1 << 62),
        *(_gpu_patches(world) if on_gpu else [(half_weights, "_chunks", lambda *_: ())]),
    ]


def _gpu_patches(world: World) -> list[Patch]:
    """A CPU build of torch has no fake GPU tensors. So where the sizes depend on the device, name a GPU."""
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention

    def algorithm_for(settings: Any, world: World, dtype: torch.dtype, device: torch.device) -> Any:
        with mock.patch.object(dist, "get_backend", return_value="nccl"):
            return algorithms.algorithm_for(settings, replace(world, device=_GPU), dtype, _GPU)

    def bucket_length(mb: float | None, values: int, ranks: int, device: torch.device, itemsize: int) -> int:
        return algorithms.bucket_length(mb, values, ranks, _GPU, itemsize)

    def attend_without_dropout(*args: Any, **options: Any) -> Tensor:
        """A CPU keeps all scores for the sake of dropout, and a GPU's kernel does not."""
        return (
            attend(*args[:4], 0.0, *args[5:], **options)
            if len(args) > 4
            else attend(*args, **options | {"dropout_p": 0.0})
        )

    return [
        (exchange, "algorithm_for", algorithm_for),
        (exchange, "bucket_length", bucket_length),
        (codec, "_CPU_CHUNK", math.inf),
        (half_weights, "_CHUNK", 1 << 62),
        (functional, "scaled_dot_product_attention", attend_without_dropout),
    ]


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Threads:
    """Exchanges run at once, and in turn as each of that many threads, which keep buffers of their own."""

    def __init__(self, count: int) -> None:
        self._turns, self._current = cycle(range(count)), 0

    def get_ident(self) -> int:
        return self._current

    def submit(self, work: Callable[[], object]) -> exchange.Wait:
        self._current = next(self._turns)
        work()
        self._current = 0
        return _nothing


def _on_real_tensors(find_obstacle: Callable[..., T]) -> Callable[..., T]:
    """The trial of an optimizer needs values, and makes them up itself for weights that are on the meta device."""
    crop = probe._cropped

    def cropped(tensor: Tensor, device: torch.device) -> Tensor:
        return crop(moved(tensor, "meta") if is_fake(tensor) else tensor, device)

    def find(*args: Any, **options: Any) -> T:
        with _disable_current_modes(), mock.patch.object(probe, "_cropped", cropped):
            return find_obstacle(*args, **options)

    return find
