"""The optimizer updates a master, and the working weight is refreshed from it."""

from collections.abc import Sequence
from typing import Protocol

from hydraspeed.accelerator import Accelerator
from hydraspeed.engine.parameters import Entry, Master


class Masters(Protocol):
    def add(self, entries: Sequence[Entry]) -> None:
        """Give entries that have just been sharded their masters. Every rank calls this."""

    def load(self, entries: Sequence[Entry]) -> None:
        """Before the update: bring the weights and the reduced gradients to the masters."""

    def store(self, entries: Sequence[Entry]) -> None:
        """After it: bring the new weights to the shards."""


class ShardMasters:
    """For optimizers that treat each value on its own. A master is a shard, or its copy in host memory."""

    def __init__(self, accelerator: Accelerator, offload: bool, weights_are_sharded: bool) -> None:
        """Weights that exist only in shards are offloaded where they are made."""
        self._offload = offload
        self._are_copies = offload and accelerator.is_gpu and not weights_are_sharded
        self._accelerator = accelerator

    def add(self, entries: Sequence[Entry]) -> None:
        shards = [shard for entry in entries for shard in entry.shards or ()]
        tensors = [shard.weight for shard in shards]
        if self._are_copies:
            tensors = self._accelerator.on_host([(each.shape, each.dtype) for each in tensors])
        masters = dict(zip(shards, tensors, strict=True))
        for entry in entries:
            entry.masters = [Master(masters[shard], shard.start) for shard in entry.shards or ()]

    def load(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for shard, (master, _) in zip(entry.shards or (), entry.masters, strict=True):
                if shard.grad is not None:
                    master.grad = shard.grad.to(master.device, non_blocking=True)
                    # The script may have loaded or edited weights, and an edit through `.data` leaves no trace.
                    if master is not shard.weight:
                        master.copy_(shard.weight, non_blocking=True)
        if self._offload:
            self._accelerator.synchronize()

    def store(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for shard, (master, _) in zip(entry.shards or (), entry.masters, strict=True):
                if master is not shard.weight and shard.grad is not None:
                    shard.weight.copy_(master, non_blocking=True)
                master.grad = None
