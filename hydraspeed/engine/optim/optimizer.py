"""Runs the user's optimizer on this rank's masters.

Between updates its groups hold the user's own parameters, so `zero_grad` and `add_param_group` work as ever.
Its state is kept by master.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hydraspeed.accelerator import HOST, Accelerator
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.optim.kernels import fit_gradients, step_scaled
from hydraspeed.engine.optim.probe import find_obstacle, is_elementwise
from hydraspeed.engine.optim.whole_masters import WholeMasters
from hydraspeed.engine.parameters import Entry, Master, ParameterTable, parameters_of
from hydraspeed.errors import ConfigError


class ShardedOptimizer:
    def __init__(self, table: ParameterTable, exchange: Exchange, settings: EngineSettings) -> None:
        optimizer = table.optimizer
        assert optimizer is not None
        if getattr(optimizer, "holds_shards", False):
            raise ConfigError("This optimizer holds an earlier engine's shards. Build a new one.")
        self.inner = optimizer
        self.is_stepping = False
        self._table = table
        self._exchange = exchange
        # What has never been trained. Stage 3 shards it too, and gathering it for each update would be a waste.
        self._frozen = {entry for entry in table if not entry.parameter.requires_grad}
        self._stage = settings.stage_on(exchange.shards.size)
        unrounded_in_shards = self._stage == 3 or settings.half_weights
        self._masters: ShardMasters | WholeMasters = ShardMasters(
            exchange.accelerator, settings.offload, unrounded_in_shards
        )
        if not is_elementwise(optimizer):
            self._masters = WholeMasters(exchange, settings.offload, weights_are_sharded=unrounded_in_shards)
            if self._stage or settings.half_weights:
                self._require_no_obstacle(
                    HOST if settings.offload else exchange.device, self._masters.are_copies
                )

    def add(self, entries: Sequence[Entry]) -> None:
        """Give the entries masters if they are sharded, and move any state so far to those."""
        if sharded := [entry for entry in entries if entry.shards is not None]:
            self._masters.add(sharded)
        if self.has_masters:
            self.inner.holds_shards = True  # type: ignore[attr-defined]
        self._move_state_to_masters(entries)

    def _move_state_to_masters(self, entries: Sequence[Entry]) -> None:
        state, wanted = defaultdict(dict, self.inner.state), set(entries)
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                if (entry := self._table[parameter]) in wanted and (slots := state.pop(parameter, None)):
                    for master in entry.masters:
                        state[master.tensor] = {
                            key: _cut(value, key, entry, master, group) for key, value in slots.items()
                        }
        self.inner.state.clear()
        self.inner.state.update(state)

    def step(self, factor: float) -> None:
        """Update with the reduced gradient times `factor`."""
        held = {self._table[parameter] for parameter in parameters_of(self.inner)}
        self._frozen = {entry for entry in self._frozen if not entry.used}
        # In the table's order, which unlike the optimizer's is the same on all ranks.
        sharded = [
            entry
            for entry in self._table
            if entry.shards is not None and entry in held and entry not in self._frozen
        ]
        self._masters.load(sharded)
        whole = [entry for entry in held if entry.shards is None and entry.has_masters]
        for entry in whole:
            entry.masters[0].tensor.grad = entry.parameter.grad
        with self._holding(self._updated) if self.has_masters else nullcontext():
            fit_gradients(self.inner)
            self.is_stepping = True
            try:
                step_scaled(self.inner, factor)
            finally:
                self.is_stepping = False
        self._masters.store(sharded)
        for entry in whole:
            entry.masters[0].tensor.grad = None

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own, over this rank's masters."""
        with self._holding(self._listed):
            # Through the class, since the drop-in shadows the method on the object.
            return type(self.inner).state_dict(self.inner)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._holding(self._listed):
            type(self.inner).load_state_dict(self.inner, state)
        # Under the parameters themselves now lies what other ranks own.
        self._move_state_to_masters([entry for entry in self._table if not entry.masters])

    def load_whole_state_dict(self, state: dict[str, Any]) -> None:
        """That of an optimizer that was not sharded."""
        type(self.inner).load_state_dict(self.inner, state)
        self._move_state_to_masters(list(self._table))

    def numbered_masters(self) -> list[tuple[int, Entry, Master]]:
        """This rank's, each with its number in the state dict."""
        entries = [self._table[parameter] for parameter in parameters_of(self.inner)]
        listed = (tensor for entry in entries for tensor in self._listed(entry))
        numbers = {tensor: number for number, tensor in enumerate(listed)}
        return [(numbers[master.tensor], entry, master) for entry in entries for master in entry.masters]

    def layout(self) -> int:
        """A checksum of which parts of which parameters this rank updates."""
        parts = [
            (entry.name, master.start, master.tensor.numel())
            for entry in self._table
            for master in entry.masters
        ]
        return zlib.crc32(repr(parts).encode())

    @property
    def is_sharded(self) -> bool:
        return any(entry.shards is not None for entry in self._table)

    @property
    def has_masters(self) -> bool:
        return any(entry.has_masters for entry in self._table)

    def _updated(self, entry: Entry) -> list[Tensor]:
        return [] if entry.shards is not None and entry in self._frozen else _tensors(entry)

    def _listed(self, entry: Entry) -> list[Tensor]:
        """What stands for the entry in a state dict.

        With whole masters each entry keeps its place, so that positions mean the same at every stage.
        """
        return _tensors(entry) or ([entry.parameter] if isinstance(self._masters, WholeMasters) else [])

    def _require_no_obstacle(self, device: torch.device, on_copies: bool) -> None:
        found = find_obstacle(
            self.inner, self._exchange.accelerator, device, on_copies, apart=bool(self._stage)
        )
        obstacle = found and f"its update of {self._table[found[0]].name} {found[1]}"
        if first := next(filter(None, self._exchange.world.all_gather_object(obstacle)), None):
            name = type(self.inner).__name__
            raise ConfigError(
                f"ZeRO stage {self._stage} cannot shard {name}: {first}. Use stage 0."
                if self._stage
                else f"With half_weights, {name} cannot be given masters: {first}. Turn half_weights off."
            )

    @contextmanager
    def _holding(self, tensors_of: Callable[[Entry], list[Tensor]]) -> Iterator[None]:
        """In here, the groups hold other tensors in each parameter's stead."""
        keys = ("params", "param_names")
        before = [{key: group[key] for key in keys if key in group} for group in self.inner.param_groups]
        for group in self.inner.param_groups:
            entries = [self._table.get(parameter) for parameter in group["params"]]
            # One that has only just been added is not in the table yet.
            masters = [
                tensors_of(entry) if entry else [each]
                for entry, each in zip(entries, group["params"], strict=True)
            ]
            group["params"] = [tensor for own in masters for tensor in own]
            if "param_names" in group:
                names = zip(group["param_names"], masters, strict=True)
                group["param_names"] = [name for name, own in names for _ in own]
        try:
            yield
        finally:
            # By position, since load_state_dict makes new groups.
            for group, own_lists in zip(self.inner.param_groups, before, strict=True):
                group.update(own_lists)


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


def _tensors(entry: Entry) -> list[Tensor]:
    return [master.tensor for master in entry.masters]


def _cut(value: Any, key: str, entry: Entry, master: Master, group: dict[str, Any]) -> Any:
    """A master's part of one value of a parameter's state."""
    tensor, start = master
    if not isinstance(value, Tensor):
        return value
    if key == "step" or value.shape != entry.parameter.shape:
        if value.is_meta:
            return torch.zeros_like(value, device="cpu")
        return value.clone() if key == "step" and value.is_cpu else value.to(tensor.device, copy=True)
    if value.is_meta:  # Adagrad makes its state when it is built.
        return tensor.new_full(tensor.shape, group.get("initial_accumulator_value", 0))
    dtype = tensor.dtype if value.is_floating_point() else value.dtype
    if start is None:
        return value.to(tensor.device, dtype)
    return value.flatten()[start : start + tensor.numel()].to(tensor.device, dtype, copy=True)
