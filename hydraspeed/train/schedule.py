"""The learning rate as a function of the step alone, so that it needs no state to resume."""

import math
from collections.abc import Iterable
from typing import Any

from hydraspeed.config.schema import ScheduleSettings, Settings
from hydraspeed.errors import ConfigError


def lr_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """What the configured rate is multiplied by in `step`, which counts from 1."""
    if step <= schedule.warmup_steps:
        return step / schedule.warmup_steps
    falling = steps - schedule.warmup_steps
    if schedule.shape == "wsd":
        falling = min(falling, math.ceil(steps / 5) if schedule.decay_steps is None else schedule.decay_steps)
        if step <= steps - falling:
            return 1.0
    progress = (step - 1 - (steps - falling)) / falling
    height = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return schedule.final_ratio + (1 - schedule.final_ratio) * height.get(schedule.shape, height["linear"])


def with_lr_scales(parameters: Iterable[Any], settings: Settings) -> Iterable[Any]:
    """The task's parameter groups, each with the peak rate that its `lr_scale` asks for."""
    groups, rate = list(parameters), settings.optim.get("lr")
    if not groups or not all(isinstance(group, dict) for group in groups):
        return groups
    if rate is not None and "optim.lr" not in settings.left_out and all("lr" in group for group in groups):
        raise ConfigError(
            "optim.lr would have no effect, since each of the task's parameter_groups() has an lr of its own. "
            "Give the groups an lr_scale instead, which multiplies optim.lr, or leave optim.lr out."
        )
    for group in groups:
        if "lr_scale" in group and ("lr" in group or rate is None):
            raise ConfigError(
                "task: a group's lr_scale multiplies optim.lr. It needs that key, and no lr of its own."
            )
    return [group | {"lr": rate * group["lr_scale"]} if "lr_scale" in group else group for group in groups]
