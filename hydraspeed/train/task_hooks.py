"""Calls the methods that a task has for the time between steps. Every rank makes each call."""

from contextlib import nullcontext

import torch

from hydraspeed.data.randomness import seed_everything
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.launch.rank import Rank
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tasks.protocol import Task


def after_step(task: Task, engine: Engine, rank: Rank) -> None:
    if not task.has("after_step"):
        return
    # It may take its time, as when it generates samples.
    rank.heartbeat.begin(f"in after_step() of step {engine.steps}")
    engine.wait_for_params()
    # Under autocast, arithmetic on fp32 weights would be rounded.
    with torch.no_grad(), engine.autocast() if engine.settings.half_weights else nullcontext():
        task.after_step(engine.model)
    assert isinstance(engine, ImplicitEngine)
    engine.after_edits()


def show_a_sample(task: Task, engine: Engine, rank: Rank, title: str) -> None:
    seed_everything(task.run.seed, engine.device)
    with engine.averaged(), evaluating(engine.model):
        if text := engine.forward(lambda: task.sample(engine.model)):
            rank.events.emit("sample", title=title, text=text)
