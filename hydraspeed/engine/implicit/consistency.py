"""Refuses ranks that have come to train different things, and an optimizer that trains nothing.

In most steps this only adds a few flags to a message that is sent anyway.
"""

import zlib
from typing import NamedTuple

import torch

from hydraspeed.comm.exchange import Exchange
from hydraspeed.comm.world import ranks_differ, signed
from hydraspeed.engine.model.half_weights import gradient_type
from hydraspeed.engine.model.same_start import OTHER_MODEL, hyperparameters
from hydraspeed.engine.parameters import Entry, ParameterTable, parameters_of
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.private.torch import without_subclasses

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
        self._world = exchange.world
        self.note_weights()

    def note_weights(self) -> None:
        """From here on, a change to a weight is the script's."""
        # At stage 3 a weight exists only once, so the ranks cannot have different ones.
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
            self._require_same_weights([entry for entry in self._versions if entry.used])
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
        if not entries:
            return
        weights = [entry.parameter for entry in entries]
        sums, norms = (
            torch.stack(
                [*(each.sum(dtype=gradient_type(each)) for each in weights), *torch._foreach_norm(weights)]
            )
            .view(2, -1)
            .tolist()
        )
        extremes = self._world.max([*sums, *(-total for total in sums), *norms])
        for number, entry in enumerate(entries):
            highest, negated_lowest, norm = extremes[number :: len(entries)]
            if highest + negated_lowest > _DRIFT * norm:
                raise TrainingError(
                    f"The ranks' weights have come apart: the sum of {entry.name} lies between {-negated_lowest:g} "
                    f"and {highest:g}. Load or edit weights in the same way on all ranks, with the same random "
                    "numbers, or before initialize()."
                )
