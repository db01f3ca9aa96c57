"""Refuses ranks that have come to train different things, and an optimizer that trains nothing.

In most steps this only adds a few flags to a message that is sent anyway.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydraspeed.comm.world import Flags, World, ranks_differ, signed
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.model.half_weights import gradient_type
from hydraspeed.engine.optim.probe import float_settings
from hydraspeed.engine.parameters import Entry, ParameterTable, parameters_of
from hydraspeed.errors import ConfigError, TrainingError

_FIRST_STEPS, _STEPS_BETWEEN_COMPARISONS = 3, 100
# Relative to a weight's norm. Kernels that are not deterministic may part the ranks by a little.
_DRIFT = 1e-3
_OTHER_MODEL = "Build the optimizer from the parameters of the very model that is passed to initialize()."


def require_same_start(table: ParameterTable, settings: EngineSettings, world: World) -> None:
    facts: dict[str, Any] = {f"the setting {key}": value for key, value in vars(settings).items()}
    optimizer = table.optimizer
    facts["the optimizer's class"] = type(optimizer).__name__
    if optimizer is not None:
        facts |= _hyperparameters(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                name, state = table[parameter].name, optimizer.state.get(parameter, {})
                facts[f"the optimizer's group of {name}"] = number
                facts[f"the checksum of the optimizer's state for {name}"] = _checksum(list(state.values()))
    world.require_same(facts)
    held = parameters_of(optimizer)
    inside = [entry.parameter for entry in table if not entry.is_outside]
    shapes = [[each.shape for each in tensors if each.requires_grad] for tensors in (held, inside)]
    if len(held) > 1 and all(table[each].is_outside for each in held) and shapes[0] == shapes[1]:
        raise ConfigError(f"The optimizer holds the parameters of another copy of the model. {_OTHER_MODEL}")


def is_check_due(steps: int) -> bool:
    return steps < _FIRST_STEPS or steps % _STEPS_BETWEEN_COMPARISONS == 0


class StepCheck:
    """`flags` go into the step's message, and `check` reads the answer before the update."""

    def __init__(self, table: ParameterTable, world: World) -> None:
        self._table = table
        self._world = world
        self._versions: dict[Entry, int] = {}

    def note_weights(self) -> None:
        """From here on, a change to a weight is the script's."""
        # At stage 3 a weight exists only once, so the ranks cannot have different ones.
        whole = (entry for entry in self._table if not entry.is_dtensor)
        self._versions = {entry: entry.parameter._version for entry in whole}

    def flags(self, steps: int) -> Flags:
        # An edit through `.data` leaves no trace, so the weights are also compared early in a run, and now and then.
        edited = is_check_due(steps) or any(
            entry.parameter._version != version for entry, version in self._versions.items()
        )
        settings = repr(_hyperparameters(self._table.optimizer)) if self._table.optimizer else ""
        return {"edited": [edited], "hyperparameters": signed(zlib.crc32(settings.encode()))}

    def check(self, agreed: Flags) -> None:
        assert self._table.optimizer is not None
        if ranks_differ(agreed["hyperparameters"]):
            advice = "A scheduler that follows the loss needs the same value on all ranks."
            self._world.require_same(_hyperparameters(self._table.optimizer), advice, TrainingError)
        if any(agreed["edited"]) and self._world.size > 1:
            self._require_same_weights([entry for entry in self._versions if entry.used])
        held = [self._table[each] for each in parameters_of(self._table.optimizer)]
        if all(entry.is_outside and not entry.used for entry in held) and (
            trained_elsewhere := next((entry for entry in self._table if entry.used), None)
        ):
            raise ConfigError(
                f"{trained_elsewhere.name} has a gradient, but nothing that the optimizer holds does, and it holds "
                f"none of the model's parameters. {_OTHER_MODEL}"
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


def _hyperparameters(optimizer: Optimizer) -> dict[str, Any]:
    return {
        f"{key} in the optimizer's group {number}": value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in float_settings(group, ["lr", *optimizer.defaults]).items()
    }


def _checksum(values: list[Any]) -> float:
    tensors = (each for each in values if isinstance(each, Tensor) and not each.is_meta)
    return float(sum(each.sum(dtype=torch.float64).nan_to_num() for each in tensors if not each.is_complex()))
