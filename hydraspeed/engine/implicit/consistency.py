"""Refuses ranks that have come to train different things, and an optimizer that trains nothing.

In most steps this only adds a few flags to a message that is sent anyway.
"""

import math
import zlib
from itertools import cycle
from typing import NamedTuple

import torch

from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import ranks_differ, signed
from hydraspeed.engine.model.half_weights import gradient_type
from hydraspeed.engine.model.same_start import OTHER_MODEL, hyperparameters
from hydraspeed.engine.parameters import Entry, ParameterTable, parameters_of
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.private.torch import local_values, without_subclasses

_FIRST_STEPS, _STEPS_BETWEEN_COMPARISONS = 3, 100
# Relative to a weight's norm. Kernels that are not deterministic may part the ranks by a little.
_DRIFT = 1e-3


def is_check_due(steps: int) -> bool:
    return steps < _FIRST_STEPS or steps % _STEPS_BETWEEN_COMPARISONS == 0


class CheckFlags(NamedTuple):
    edited: bool
    hyperparameters: list[int]


class StepCheck:
    """`flags` go into the step's message, and `check` reads the answer before the update."""

    def __init__(self, table: ParameterTable, exchange: Exchange) -> None:
        self._table = table
        self._world, self._exchange = exchange.world, exchange
        self.note_weights()

    def note_weights(self) -> None:
        """From here on, a change to a weight is the script's."""
        whole = (entry for entry in self._table if not entry.is_dtensor)
        with without_subclasses():
            self._versions = {entry: entry.parameter._version for entry in whole}

    def flags(self, steps: int) -> CheckFlags:
        # An edit through `.data` leaves no trace, so the weights are also compared early in a run, and now and then.
        edited = is_check_due(steps) or any(
            entry.parameter._version != version for entry, version in self._versions.items()
        )
        settings = repr(hyperparameters(self._table.optimizer)) if self._table.optimizer else ""
        return CheckFlags(edited, signed(zlib.crc32(settings.encode())))

    def check(self, agreed: CheckFlags) -> None:
        assert self._table.optimizer is not None
        if ranks_differ(agreed.hyperparameters):
            advice = "A scheduler that follows the loss needs the same value on all ranks."
            self._world.require_same(hyperparameters(self._table.optimizer), advice, TrainingError)
        if agreed.edited and self._world.size > 1:
            self._require_same_weights([entry for entry in self._table if entry.used])
        held = [self._table[each] for each in parameters_of(self._table.optimizer)]
        if all(entry.is_outside and not entry.used for entry in held) and (
            trained_elsewhere := next((entry for entry in self._table if entry.used), None)
        ):
            raise ConfigError(
                f"{trained_elsewhere.name} has a gradient, but nothing that the optimizer holds does, and it holds "
                f"none of the model's parameters. {OTHER_MODEL}"
            )

    @torch.no_grad()
    def _require_same_weights(self, entries: list[Entry]) -> None:
        shards = self._exchange.shards
        # Shards are compared only with their replicas'. So each place in a group has numbers of its own.
        places = shards.size if self._exchange.replicas and any(each.is_dtensor for each in entries) else 1
        if not (entries := [entry for entry in entries if self._exchange.replicas or not entry.is_dtensor]):
            return
        weights = [local_values(each.parameter) if each.is_dtensor else each.parameter for each in entries]
        figures = [*(each.sum(dtype=gradient_type(each)) for each in weights), *torch._foreach_norm(weights)]
        sums, norms = torch.stack([each.to(self._exchange.device) for each in figures]).view(2, -1).tolist()
        table = torch.full((places, 3, len(entries)), -math.inf, dtype=torch.float64, device="cpu")
        table[shards.rank % places] = table.new_tensor([sums, [-total for total in sums], norms])
        extremes = table.new_tensor(self._world.max(table.flatten().tolist())).view_as(table).mT.flatten(0, 1)
        for entry, (highest, negated_lowest, norm) in zip(cycle(entries), extremes.tolist()):
            if highest + negated_lowest > _DRIFT * norm:
                raise TrainingError(
                    f"The ranks' weights have come apart: the sum of {entry.name} lies between {-negated_lowest:g} "
                    f"and {highest:g}. Load or edit weights in the same way on all ranks, with the same random "
                    "numbers, or before initialize()."
                )
