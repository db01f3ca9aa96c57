"""Which strategy gets which parameter. That is decided when the engine is built, and again by its `rebuild`."""

from collections.abc import Sequence

from torch import Tensor, nn

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.exchange import Exchange
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.model.half_weights import HALF_TYPES, give_whole_master
from hydraspeed.engine.model.placement import (
    Placer,
    bottom_up,
    full_precision_only,
    promote,
    require_same_tensors,
    require_type,
)
from hydraspeed.engine.optim.sparse import sparse_parameters
from hydraspeed.engine.parallel.fsdp.sharding import shard_model
from hydraspeed.engine.parallel.fsdp.strategy import FullySharded
from hydraspeed.engine.parallel.fsdp.unit import Unit
from hydraspeed.engine.parallel.replicated import Replicated
from hydraspeed.engine.parallel.sharded import Sharded
from hydraspeed.engine.parallel.sparse import Sparse
from hydraspeed.engine.parallel.strategy import Strategy
from hydraspeed.engine.parameters import Entry, ParameterTable


class Assignment:
    def __init__(self, table: ParameterTable, exchange: Exchange, settings: EngineSettings) -> None:
        self._table, self._exchange, self._settings = table, exchange, settings
        self._placer = Placer(table.model, exchange.world, exchange.accelerator)
        self.stage = settings.stage_on(exchange.shards.size)
        # Only the first sends during a backward pass, and the others after it. So all ranks start their collectives
        # in one order, whatever order their gradients arrive in.
        self.strategies = [Strategy([])]
        self.fsdp: FullySharded | None = None
        # What is frozen, or has been unfrozen or added since the last call.
        self.unowned = list(table)

    def place_model(self, blocks: Sequence[nn.Module] | None) -> list[Strategy]:
        """Put it on the device. Like the next, this returns the new strategies, and every rank calls it."""
        table, settings = self._table, self._settings
        self._placer.place_outside([entry.parameter for entry in table.outside()])
        trained = [entry for entry in table if entry.parameter.requires_grad]
        if self.stage == 3:
            replicated = sparse_parameters(table.model, table.optimizer)
            units = shard_model(table, blocks, replicated, self._placer, self._exchange, settings)
            self.fsdp = self._fully_sharded(units)
            self.fsdp.is_trained = table.optimizer is not None
            return self._keep([self.fsdp]) + self._assign(
                [entry for entry in trained if not entry.is_dtensor]
            )
        half = set[Tensor]()
        if settings.half_weights:
            half = {entry.parameter for entry in trained} - full_precision_only(table)
        sharded = self._sharded_of(trained, half)
        whole = half.difference(sharded.parameters if sharded else ())
        # Module by module into its last place, so that the device never holds the weights twice.
        for module in bottom_up(table.model):
            self._placer.place([module])
            for parameter in module.parameters(recurse=False):
                if sharded:
                    sharded.adopt(parameter)
                if parameter in whole and not table[parameter].has_masters:
                    give_whole_master(table[parameter], WIRE_DTYPES[settings.precision])
        return self._make_strategies(trained, sharded)

    def rebuild(self) -> list[Strategy]:
        """For what any rank trains, and no strategy owns yet."""
        self.place_added()
        trained = self._exchange.world.agree([entry.is_trained for entry in self.unowned])
        entries = [entry for entry, is_trained in zip(self.unowned, trained, strict=True) if is_trained]
        require_type(entries, self._exchange.dtype)
        return self._assign(entries)

    def place_added(self) -> None:
        """Give what has been added to the optimizer rank 0's values. Every rank calls this."""
        added = self._table.add_new()
        self.unowned += added
        promote(parameters := [entry.parameter for entry in added])
        require_same_tensors(self._exchange.world, [(entry.name, entry.parameter) for entry in added])
        self._placer.place_outside(parameters)

    def remove_hooks(self) -> None:
        for strategy in self.strategies:
            strategy.hooks.remove()

    def _fully_sharded(self, units: Sequence[Unit]) -> FullySharded:
        return FullySharded(units, self._exchange)

    def _sharded(self, entries: Sequence[Entry]) -> Sharded:
        return Sharded(entries, self._exchange, self._settings)

    def _assign(self, entries: Sequence[Entry]) -> list[Strategy]:
        """Parameters that are on the device already."""
        half = {entry.parameter for entry in entries if entry.parameter.dtype in HALF_TYPES}
        sharded = self._sharded_of(entries, half)
        for parameter in half.difference(sharded.parameters if sharded else ()):
            give_whole_master(self._table[parameter], parameter.dtype)
        return self._make_strategies(entries, sharded)

    def _sharded_of(self, entries: Sequence[Entry], half: set[Tensor]) -> Sharded | None:
        if self.stage not in (1, 2):
            return None
        # Both of two updates must reach memory that is shared, so every rank makes both.
        whole = overlapping(entry.parameter for entry in self._table)
        whole |= sparse_parameters(self._table.model, self._table.optimizer)
        # Gradients tend to arrive in the reverse of the order in which parameters were made.
        chosen = [
            entry
            for entry in reversed(entries)
            if entry.parameter not in whole
            and entry.parameter.numel()
            and (entry.parameter in half) == self._settings.half_weights
        ]
        return self._sharded(chosen) if chosen else None

    def _make_strategies(self, entries: Sequence[Entry], sharded: Sharded | None) -> list[Strategy]:
        if self._exchange.world.size == 1 and not self.stage:
            return self._keep([Strategy(entries)])
        new: list[Strategy] = []
        if sharded:
            sharded.attach()
            new.append(sharded)
        sparse = sparse_parameters(self._table.model, self._table.optimizer)
        rest = [entry for entry in reversed(entries) if entry.shards is None]
        if dense := [entry for entry in rest if entry.parameter not in sparse]:
            # Those of an earlier call have no shards to move, so they can join these in one set of buckets.
            for earlier in [each for each in self.strategies if isinstance(each, Replicated)]:
                earlier.hooks.remove()
                self.strategies.remove(earlier)
                dense += earlier.entries
            new.append(Replicated(dense, self._exchange))
        if rows := [entry for entry in rest if entry.parameter in sparse]:
            new.append(Sparse(rows, self._exchange))
        return self._keep(new)

    def _keep(self, new: list[Strategy]) -> list[Strategy]:
        self.strategies = sorted([*self.strategies, *new], key=_gain_from_overlap, reverse=True)
        owned = {entry for strategy in new for entry in strategy.entries}
        self.unowned = [entry for entry in self.unowned if entry not in owned]
        return new


def _gain_from_overlap(strategy: Strategy) -> tuple[bool, bool, int]:
    return strategy.reduces_every_pass, strategy.overlaps, sum(map(Tensor.numel, strategy.parameters))
