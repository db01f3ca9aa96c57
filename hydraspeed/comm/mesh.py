"""The ranks as shard groups, each of which is a replica of the others.

With 6 ranks and a shard size of 2, the shard groups are 0 1, 2 3 and 4 5, and the replica groups 0 2 4 and 1 3 5.
"""

from dataclasses import dataclass
from itertools import groupby
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from hydraspeed.comm.world import World

# Large enough for NCCL to use the channels that a bucket will.
_CONNECTING_LENGTH = 1 << 22


@dataclass(frozen=True)
class Axis:
    """The ranks that this one exchanges with for one purpose."""

    # Their numbers in the world, and this rank's place among them.
    ranks: range
    rank: int
    group: dist.ProcessGroup
    # If they fill several nodes with several each: those on this node, and those in this place on each node.
    levels: tuple[dist.ProcessGroup, dist.ProcessGroup] | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True)
class Mesh:
    # For what is not sharded.
    everyone: Axis
    shards: Axis
    # None if all ranks are one shard group.
    replicas: Axis | None


_meshes: WeakKeyDictionary[World, dict[int, Mesh]] = WeakKeyDictionary()


def mesh_of(world: World, shard_size: int) -> Mesh:
    """Every rank calls this. The groups are made once, and shared by all engines of the process."""
    meshes, ranks = _meshes.setdefault(world, {}), range(world.size)
    if not meshes:
        everyone = _axis(world, [ranks])
        meshes[world.size] = Mesh(everyone, everyone, None)
    if shard_size not in meshes:
        shards = _axis(world, [ranks[first : first + shard_size] for first in ranks[::shard_size]])
        replicas = _axis(world, [ranks[first::shard_size] for first in range(shard_size)])
        meshes[shard_size] = Mesh(meshes[world.size].everyone, shards, replicas)
    return meshes[shard_size]


def _axis(world: World, partition: list[range]) -> Axis:
    [own] = (ranks for ranks in partition if world.rank in ranks)
    group = world.gradient_group if len(partition) == 1 else world.split([*map(list, partition)])
    by_node = [
        [list(on) for _, on in groupby(ranks, lambda rank: rank // world.local_size)] for ranks in partition
    ]
    counts, levels = {len(on_node) for nodes in by_node for on_node in nodes}, None
    if world.has_like_nodes() and len(counts) == 1 and 1 < min(counts) < len(own):
        levels = (
            world.split([on_node for nodes in by_node for on_node in nodes]),
            world.split([list(column) for nodes in by_node for column in zip(*nodes, strict=True)]),
        )
    if dist.get_backend(group) == "nccl":
        for each in (group, *(levels or ())):
            _connect(each, world)
    return Axis(own, own.index(world.rank), group, levels)


def _connect(group: dist.ProcessGroup, world: World) -> None:
    """NCCL connects, and takes memory beside torch's, at the first collective of each kind in each group.

    That must not come after the tuner has measured what is free, nor in the middle of a step.
    """
    sent, received = torch.zeros(2, group.size(), _CONNECTING_LENGTH // group.size(), device=world.device)
    transport = world.transport(group, world.accelerator)
    transport.all_reduce(sent)
    transport.all_to_all(sent, received, tag=0)
    transport.all_gather(received, tag=0)
    world.accelerator.synchronize()
