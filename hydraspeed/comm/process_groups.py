"""Connects the ranks: the default process group, and the world's own."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from hydraspeed.accelerator import accelerator_of
from hydraspeed.comm.discovery import find_place
from hydraspeed.comm.mesh import mesh_of
from hydraspeed.comm.network import choose_gloo_interface
from hydraspeed.comm.world import World, sched_batch_threads
from hydraspeed.errors import TrainingError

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
        gradients = _new_group("nccl" if on_gpu else "gloo", timeout)
        control, background = _new_group("gloo", timeout), _new_group("gloo", timeout)
        place = rank, size, local_rank, local_size
        _worlds[default] = World(*place, accelerator_of(device), gradients, control, background, timeout)
        mesh_of(_worlds[default], size)
    return _worlds[default]


def local_place(rank: int, size: int) -> tuple[int, int]:
    """A script that has started the default group under srun or mpirun may not have set torchrun's variables."""
    place = find_place()
    if place and (place.rank, place.size) == (rank, size) and place.local_rank is not None:
        rank, size = place.local_rank, place.local_size or size
    return int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))


def _new_group(backend: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    with sched_batch_threads():
        return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout))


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
