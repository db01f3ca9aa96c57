"""The engine's list of reducers: which one gets which parameter, and the message that they share."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import Flags
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.implicit.external_backward import ForeignPasses
from hydraspeed.engine.model.half_weights import HALF_TYPES, give_whole_master
from hydraspeed.engine.model.placement import (
    Placer,
    bottom_up,
    full_precision_only,
    promote,
    require_same_tensors,
    require_type,
)
from hydraspeed.engine.optim.norm import gradient_values
from hydraspeed.engine.optim.sparse import sparse_parameters
from hydraspeed.engine.parallel.flat_weights import FlatWeights
from hydraspeed.engine.parallel.fsdp.sharding import shard_model
from hydraspeed.engine.parallel.fsdp.strategy import FSDPReducer
from hydraspeed.engine.parallel.local import LocalReducer
from hydraspeed.engine.parallel.replicated import ReplicatedReducer
from hydraspeed.engine.parallel.sharded import FlatShardReducer
from hydraspeed.engine.parallel.sparse import SparseRowReducer
from hydraspeed.engine.parallel.strategy import Reducer
from hydraspeed.engine.parameters import Entry, ParameterTable


class Reducers:
    """Only the first sends during a backward pass, and the others after it.

    So all ranks start their collectives in one order, whatever order their gradients arrive in.
    """

    def __init__(
        self,
        table: ParameterTable,
        exchange: Exchange,
        settings: EngineSettings,
        foreign_passes: ForeignPasses,
        on_assigned: Callable[[Sequence[Entry]], None],
    ) -> None:
        self._table = table
        self._exchange = exchange
        self._settings = settings
        self._foreign_passes = foreign_passes
        self._on_assigned = on_assigned
        self._placer = Placer(table.model, exchange.world, exchange.accelerator)
        self._is_alone = exchange.world.size == 1 and not settings.offload
        self._reducers: list[Reducer] = [LocalReducer([])]
        # What is frozen, or has not been through a step since it was unfrozen or added to the optimizer.
        self._unowned = list(table)
        # What has been added, and does not have rank 0's values yet.
        self._added: list[Entry] = []

    def __iter__(self) -> Iterator[Reducer]:
        return iter(self._reducers)

    @property
    def first(self) -> Reducer:
        return self._reducers[0]

    def place_model(self, blocks: Sequence[nn.Module] | None) -> None:
        """Put it on the device, and give its parameters their reducers."""
        table, settings = self._table, self._settings
        self._placer.place_outside([entry.parameter for entry in table.outside()])
        if settings.stage == 3 and not self._is_alone:
            replicated = sparse_parameters(table.model, table.optimizer)
            units = shard_model(table, blocks, replicated, self._placer, self._exchange, settings)
            self._append([FSDPReducer(table.model, units, self._exchange, self._foreign_passes)])
            self._watch_unowned()
            self._append(
                self._reducers_for([entry for entry in self._unowned if entry.parameter.requires_grad])
            )
        else:
            self._place_whole_model()

    def _watch_unowned(self) -> None:
        """Before any reducer hooks them, so that these hooks run first."""
        for entry in self._unowned:
            self._foreign_passes.watch(entry.parameter)

    def _place_whole_model(self) -> None:
        """Module by module into its last place, so that the device never holds the weights twice."""
        table, settings = self._table, self._settings
        trained = [entry for entry in table if entry.parameter.requires_grad]
        half = (
            {entry.parameter for entry in trained} - full_precision_only(table)
            if settings.half_weights
            else set()
        )
        sharded = self._to_shard(trained, half)
        weights = self._flat_weights(sharded)
        whole = half - {entry.parameter for entry in sharded}
        for module in bottom_up(table.model):
            self._placer.place([module])
            for parameter in module.parameters(recurse=False):
                if weights is not None:
                    weights.adopt(parameter)
                if parameter in whole and not table[parameter].has_masters:
                    give_whole_master(table[parameter], WIRE_DTYPES[settings.precision])
        self._watch_unowned()
        self._append(self._new_reducers(trained, sharded, weights))

    def needs_to_grow(self) -> bool:
        """Whether this rank trains a parameter that has no reducer."""
        for entry in self._table.add_new():
            self._added.append(entry)
            self._unowned.append(entry)
        return bool(self._added) or any(map(_is_trained, self._unowned))

    def place_added(self) -> None:
        """Give what has been added to the optimizer rank 0's values. Every rank calls this."""
        self.needs_to_grow()
        added, self._added = {entry.name: entry.parameter for entry in self._added}, []
        promote(added.values())
        require_same_tensors(self._exchange.world, added.items())
        self._placer.place_outside(list(added.values()))
        for parameter in added.values():
            self._foreign_passes.watch(parameter)

    def grow(self) -> list[Reducer]:
        """Make reducers for what any rank trains, and none owns yet. Every rank calls this."""
        self.place_added()
        trained = self._exchange.world.max([_is_trained(entry) for entry in self._unowned])
        entries = [entry for entry, flag in zip(self._unowned, trained, strict=True) if flag]
        require_type(entries, self._exchange.dtype)
        return self._append(self._reducers_for(entries))

    def reduce(self, flags: Flags) -> Flags:
        """The caller's flags travel with the reducers' own, and come back as the ranks' maximum."""
        agreed = self._reduce(self._reducers, {**flags, "grow": [self.needs_to_grow()]})
        if any(agreed["grow"]):
            self._reduce(self.grow(), {})
        return agreed

    def whole_entries(self) -> list[Entry]:
        """Those whose parameter is whole on every rank."""
        return [entry for entry in self._table if not entry.is_dtensor]

    def follow_conversions(self) -> list[Entry]:
        """Hook the parameters again that the script has converted and converted back, and return them."""
        # Stage 3 refuses conversions.
        converted = [] if isinstance(self.first, FSDPReducer) else self._foreign_passes.follow_conversions()
        for reducer in self._reducers if converted else ():
            reducer.hooks.follow_conversions()
        return [self._table[parameter] for parameter in converted]

    def has_sent(self) -> bool:
        return self.first.has_sent

    def grads_are_the_mean(self) -> bool:
        grows = self.needs_to_grow()
        return self._is_alone or (not grows and all(each.grads_are_the_mean for each in self._reducers))

    def scale_grads(self, factor: float) -> None:
        if factor != 1 and (values := gradient_values(entry.parameter for entry in self.whole_entries())):
            torch._foreach_mul_(values, factor)

    def take_edits(self) -> None:
        for reducer in self._reducers if self._settings.half_weights else ():
            reducer.take_edits()

    def zero_grad(self) -> None:
        for reducer in self._reducers:
            reducer.zero_grad()
        for entry in self._unowned:
            entry.parameter.grad = None

    def close(self) -> None:
        for reducer in self._reducers:
            reducer.hooks.remove()

    def _reduce(self, reducers: Sequence[Reducer], flags: Flags) -> Flags:
        *own, agreed = self._exchange.world.max_flags(*(each.finish_sending() for each in reducers), flags)
        for reducer, its_flags in zip(reducers, own, strict=True):
            reducer.assign_grads(its_flags)
        return agreed

    def _reducers_for(self, entries: Sequence[Entry]) -> list[Reducer]:
        """For parameters that are on the device already."""
        half = {entry.parameter for entry in entries if entry.parameter.dtype in HALF_TYPES}
        sharded = self._to_shard(entries, half)
        for entry in set(entries).difference(sharded):
            if entry.parameter in half:
                give_whole_master(entry, entry.parameter.dtype)
        return self._new_reducers(entries, sharded, self._flat_weights(sharded))

    def _to_shard(self, entries: Sequence[Entry], half: set[Tensor]) -> list[Entry]:
        if self._settings.stage not in (1, 2) or self._is_alone:
            return []
        # Both of two updates must reach memory that is shared, so every rank makes both.
        whole = overlapping(entry.parameter for entry in self._table)
        whole |= sparse_parameters(self._table.model, self._table.optimizer)
        # Gradients tend to arrive in the reverse of the order in which parameters were made.
        return [
            entry
            for entry in reversed(entries)
            if entry.parameter not in whole
            and entry.parameter.numel()
            and (entry.parameter in half) == self._settings.half_weights
        ]

    def _flat_weights(self, sharded: Sequence[Entry]) -> FlatWeights | None:
        parameters = [entry.parameter for entry in sharded]
        return FlatWeights(parameters, self._exchange, self._settings) if parameters else None

    def _new_reducers(
        self, entries: Sequence[Entry], sharded: Sequence[Entry], weights: FlatWeights | None
    ) -> list[Reducer]:
        if self._is_alone:
            return [LocalReducer(entries)]
        sparse, taken = sparse_parameters(self._table.model, self._table.optimizer), set(sharded)
        rows = [entry for entry in reversed(entries) if entry.parameter in sparse]
        replicated = [
            entry for entry in reversed(entries) if entry.parameter not in sparse and entry not in taken
        ]
        reducers: list[Reducer] = []
        if weights is not None:
            reducers.append(FlatShardReducer(sharded, weights, self._exchange, self._settings))
        if replicated:
            replicated += self._release_replicated()
            reducers.append(ReplicatedReducer(replicated, self._exchange))
        if rows:
            reducers.append(SparseRowReducer(rows, self._exchange))
        return reducers

    def _release_replicated(self) -> list[Entry]:
        """Replicated parameters have no shards to move, so they can join new ones in one set of buckets."""
        released = [each for each in self._reducers if isinstance(each, ReplicatedReducer)]
        for reducer in released:
            reducer.hooks.remove()
            self._reducers.remove(reducer)
        return [entry for reducer in released for entry in reducer.entries]

    def _append(self, reducers: list[Reducer]) -> list[Reducer]:
        self._reducers = sorted([*self._reducers, *reducers], key=_gain_from_overlap, reverse=True)
        owned = {entry for reducer in reducers for entry in reducer.entries}
        self._on_assigned([entry for entry in self._unowned if entry in owned])
        self._unowned = [entry for entry in self._unowned if entry not in owned]
        return reducers


def _is_trained(entry: Entry) -> bool:
    # It may have been frozen again since its backward pass, as when adapters take turns.
    return entry.parameter.requires_grad or entry.parameter.grad is not None


def _gain_from_overlap(reducer: Reducer) -> tuple[bool, bool, int]:
    sends_early = not isinstance(reducer, LocalReducer | SparseRowReducer)
    return reducer.reduces_every_pass, sends_early, sum(map(Tensor.numel, reducer.parameters))
