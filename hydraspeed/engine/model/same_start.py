"""Refuses ranks that were given different things to train, and an optimizer of another model."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hydraspeed.comm.world import World
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.optim.probe import float_settings
from hydraspeed.engine.parameters import ParameterTable, parameters_of
from hydraspeed.errors import ConfigError

OTHER_MODEL = "Build the optimizer from the parameters of the very model that is passed to initialize()."


def require_same_start(table: ParameterTable, settings: EngineSettings, world: World) -> None:
    facts: dict[str, Any] = {f"the setting {key}": value for key, value in vars(settings).items()}
    optimizer = table.optimizer
    facts["the optimizer's class"] = type(optimizer).__name__
    if optimizer is not None:
        facts |= hyperparameters(optimizer)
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
        raise ConfigError(f"The optimizer holds the parameters of another copy of the model. {OTHER_MODEL}")


def hyperparameters(optimizer: Optimizer) -> dict[str, Any]:
    return {
        f"{key} in the optimizer's group {number}": value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in float_settings(group, ["lr", *optimizer.defaults]).items()
    }


def _checksum(values: list[Any]) -> float:
    tensors = (each for each in values if isinstance(each, Tensor) and not each.is_meta)
    return float(sum(each.sum(dtype=torch.float64).nan_to_num() for each in tensors if not each.is_complex()))
