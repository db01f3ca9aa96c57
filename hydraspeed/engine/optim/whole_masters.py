"""Masters for optimizers that need whole matrices, such as Muon, Adafactor and LAMB.

Each parameter has one owner in each shard group, which alone keeps its state. The gradient is reduced in shards as
ever, so every stage and wire type works. The shards then travel to the owner, and the new weights back, each way in
one all-to-all that carries about 1/N of the model from a rank.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from hydraspeed.accelerator import HOST
from hydraspeed.comm.exchange import Exchange
from hydraspeed.engine.parameters import Entry, Master, Shard


class WholeMasters:
    def __init__(self, exchange: Exchange, offload: bool, weights_are_sharded: bool) -> None:
        self._exchange = exchange
        self._world, self._group = exchange.world, exchange.mesh.shards
        self._device = HOST if offload else exchange.device
        self._is_on_host = offload and exchange.accelerator.is_gpu
        # If not, the master is the user's parameter itself.
        self.are_copies = weights_are_sharded or self._is_on_host
        self._owners: dict[Entry, int] = {}
        # For what this rank owns: the ranges that each rank has shards of.
        self._ranges: dict[Entry, list[list[slice]]] = {}
        # Frozen parameters are dealt on their own, as they have no state until they are trained.
        self._loads = {trained: [0] * self._group.size for trained in (False, True)}

    def add(self, entries: Sequence[Entry]) -> None:
        own = {
            number: [slice(shard.start, shard.start + len(shard.weight)) for shard in entry.shards or ()]
            for number, entry in enumerate(entries)
        }
        by_rank = self._world.all_gather_object(own)[: self._group.size]
        trained = self._world.broadcast_object([entry.parameter.requires_grad for entry in entries])
        for number, entry in sorted(enumerate(entries), key=lambda pair: -pair[1].parameter.numel()):
            loads = self._loads[trained[number]]
            owner = self._owners[entry] = loads.index(min(loads))
            loads[owner] += entry.parameter.numel()
            entry.masters = []
            if owner == self._group.rank:
                self._ranges[entry] = [ranges[number] for ranges in by_rank]
                entry.masters = [Master(self._new_master(entry), None)]

    def load(self, entries: Sequence[Entry]) -> None:
        used = [entry for entry in entries if entry.used]
        for master, memory in self._memory_for(used):
            master.grad = memory
        for master, memory in self._memory_for(entries if self.are_copies else []):
            master.data = memory
        self._exchange.shards.all_to_all(self._shards(used, _grad), self._parts_of_masters(used, _grad))
        if self.are_copies:
            self._exchange.shards.all_to_all(
                self._shards(entries, _weight), self._parts_of_masters(entries, Tensor.detach)
            )

    def store(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            for master, _ in entry.masters:
                master.grad = None
        self._exchange.shards.all_to_all(
            self._parts_of_masters(entries, Tensor.detach), self._shards(entries, _weight)
        )
        if self.are_copies:
            for entry in entries:
                for master, _ in entry.masters:
                    master.data = self._placeholder(master)

    def _new_master(self, entry: Entry) -> Tensor:
        if not self.are_copies:
            return entry.parameter
        master = nn.Parameter(self._placeholder(entry.parameter))
        # Optimizers read marks that a script has put on its parameters.
        vars(master).update(entry.attributes)
        return master

    def _placeholder(self, like: Tensor) -> Tensor:
        """Between updates, a copy has a shape and no memory."""
        return torch.empty((), dtype=self._exchange.dtype, device=self._device).expand(like.shape)

    def _memory_for(self, entries: Sequence[Entry]) -> Iterable[tuple[Tensor, Tensor]]:
        masters = [master.tensor for entry in entries for master in entry.masters]
        forms = [(each.shape, each.dtype) for each in masters]
        if not self._is_on_host:
            return [(each, each.new_empty(each.shape)) for each in masters]
        return zip(masters, self._exchange.accelerator.on_host(forms), strict=True)

    def _shards(self, entries: Sequence[Entry], values: Callable[[Shard], Tensor]) -> list[list[Tensor]]:
        """For each rank, this rank's shards of what that one owns."""
        by_owner: list[list[Tensor]] = [[] for _ in range(self._group.size)]
        for entry in entries:
            by_owner[self._owners[entry]] += map(values, entry.shards or ())
        return by_owner

    def _parts_of_masters(
        self, entries: Sequence[Entry], values: Callable[[Tensor], Tensor]
    ) -> list[list[Tensor]]:
        """For each rank, the parts of what this rank owns that match that one's shards."""
        by_rank: list[list[Tensor]] = [[] for _ in range(self._group.size)]
        for entry in entries:
            for master, _ in entry.masters:
                flat = values(master).reshape(-1)
                for parts, ranges in zip(by_rank, self._ranges[entry], strict=True):
                    parts += [flat[span] for span in ranges]
        return by_rank


def _grad(holder: Tensor | Shard) -> Tensor:
    assert holder.grad is not None
    return holder.grad


def _weight(shard: Shard) -> Tensor:
    return shard.weight
