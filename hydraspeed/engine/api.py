"""The library's entry point."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hydraspeed.comm.team import join
from hydraspeed.config.deepspeed import read_config
from hydraspeed.engine.engine import Engine


def initialize(
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    config: Mapping[str, Any] | str | os.PathLike[str],
) -> tuple[Engine, Optimizer | None, None, Any]:
    team = join()
    settings = read_config(config).for_engine(team.size)
    if team.device.type == "cuda":
        model.to(team.device)
    return Engine(model, optimizer, team, settings, lr_scheduler), optimizer, None, lr_scheduler
