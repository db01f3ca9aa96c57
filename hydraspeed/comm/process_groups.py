"""Connects the ranks: the default process group, and the world's own."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from hydraspeed.comm.discovery import find_place
from hydraspeed.comm.network import choose_gloo_interface
from hydraspeed.comm.transport import Transport
from hydraspeed.comm.world import World
from hydraspeed.errors import TrainingError

# Large enough for NCCL to use the channels that a bucket will.
_CONNECTING_LENGTH = 1 << 22
_worlds: dict[Any, World] = {}


def init_world(timeout: timedelta | None = None, store: dist.Store | None = None) -> World:
    """The world on the default process group, which is started first if there is none.

    Every rank calls this. The groups are made once and shared by all engines of the process.
    """
    if not dist.is_initialized():
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        start_default_group(store or rendezvous("env://", rank, size, timeout)[0], rank, size, timeout)
    default = dist.group.WORLD
    if default not in _worlds:
        _worlds.clear()
        rank, size = dist.get_rank(), dist.get_world_size()
        local_rank, local_size = local_place(rank, size)
        backends = dist.get_backend_config()
        on_gpu = "nccl" in backends and torch.cuda.is_available()
        device = _claim_gpu(local_rank) if on_gpu else torch.device("cpu")
        # Again, since a script may have started the default group.
        _choose_interface(cast(dist.ProcessGroup, default).get_group_store(), rank, size)
        if on_gpu:
            _order_nccl_launches()
        gradients = new_group("nccl" if on_gpu else "gloo", timeout)
        control, background = new_group("gloo", timeout), new_group("gloo", timeout)
        world = World(rank, size, local_rank, local_size, device, gradients, control, background, timeout)
        _worlds[default] = replace(world, node_groups=_node_groups(world, timeout))
        if on_gpu:
            _connect(_worlds[default])
    return _worlds[default]


def local_place(rank: int, size: int) -> tuple[int, int]:
    """A script that has started the default group under srun or mpirun may not have set torchrun's variables."""
    place = find_place()
    if place and (place.rank, place.size) == (rank, size) and place.local_rank is not None:
        rank, size = place.local_rank, place.local_size or size
    return int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))


def _node_groups(
    world: World, timeout: timedelta | None
) -> tuple[dist.ProcessGroup, dist.ProcessGroup] | None:
    per_node, everyone = world.local_size, list(range(world.size))
    regular = [[per_node, rank % per_node] for rank in everyone]
    if (
        world.all_gather([per_node, world.local_rank]) != regular
        or world.size % per_node
        or per_node in (1, world.size)
    ):
        return None
    nodes = [everyone[first : first + per_node] for first in range(0, world.size, per_node)]
    columns = [everyone[local_rank::per_node] for local_rank in range(per_node)]
    backend = dist.get_backend(world.gradient_group)
    with sched_batch_threads():
        intra_node, inter_node = (
            dist.new_subgroups_by_enumeration(lists, timeout, backend)[0] for lists in (nodes, columns)
        )
    return intra_node, inter_node


def new_group(backend: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    with sched_batch_threads():
        return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout))


def set_sched_batch() -> None:
    """From here on, this thread does not preempt others when it wakes."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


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


def start_default_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta | None, nccl: bool = True
) -> None:
    backend = "gloo"
    if nccl and torch.cuda.is_available():
        _order_nccl_launches()
        _claim_gpu(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    _choose_interface(store, rank, size)
    with sched_batch_threads():
        dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=timeout)
    atexit.register(_leave)


def rendezvous(url: str, rank: int, size: int, timeout: timedelta | None) -> tuple[dist.Store, int, int]:
    """As `init_process_group` does, which leaves no moment between this and connecting gloo."""
    if size == 1 and url == "env://":
        return dist.HashStore(), rank, size
    store, rank, size = next(dist.rendezvous(url, rank, size, timeout=timeout or dist.default_pg_timeout))
    return dist.PrefixStore("default_pg", store), rank, size


def _choose_interface(store: dist.Store, rank: int, size: int) -> None:
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if size > 1 and isinstance(server, dist.TCPStore):
        choose_gloo_interface(server.host, store, rank, size)


def _order_nccl_launches() -> None:
    """Communicators that are at work at once can deadlock otherwise. NCCL reads this from 2.26 on."""
    if torch.version.hip is None:
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def _connect(world: World) -> None:
    """NCCL connects, and takes memory beside torch's, at the first collective of each kind in each group.

    That must not come after the tuner has measured what is free, nor in the middle of a step.
    """
    for group in (world.gradient_group, *(world.node_groups or ())):
        sent, received = torch.zeros(2, group.size(), _CONNECTING_LENGTH // group.size(), device=world.device)
        dist.all_reduce(sent, group=group)
        transport = Transport(group)
        transport.all_to_all(sent, received, tag=0)
        transport.all_gather(received, tag=0)
    torch.cuda.synchronize(world.device)


def leave_world() -> None:
    """So that the process can start a group of its own later."""
    _worlds.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave() -> None:
    # Groups that outlive the interpreter can abort the process as it exits.
    _worlds.clear()
    if not hasattr(sys, "last_value"):
        leave_world()


def _claim_gpu(local_rank: int) -> torch.device:
    visible = torch.cuda.device_count()
    # Some launchers show each rank only its own GPU.
    if local_rank >= visible and (visible > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        raise TrainingError(f"Local rank {local_rank} needs a GPU of its own, and this node shows {visible}.")
    device = torch.device("cuda", local_rank % visible)
    torch.cuda.set_device(device)
    return device
