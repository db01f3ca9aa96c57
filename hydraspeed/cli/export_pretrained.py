"""Exports an own task's model with its `save_pretrained`, as Hugging Face's libraries have it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hydraspeed.config.given_task import MARK, GivenTask
from hydraspeed.config.secrets import restore
from hydraspeed.data.randomness import seed_everything
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.errors import ConfigError
from hydraspeed.launch.environment import environment
from hydraspeed.migrations import read_config
from hydraspeed.tasks.protocol import Task
from hydraspeed.tasks.tensor_files import LazyTensor
from hydraspeed.tracking.terminal import complain
from hydraspeed.train.finished import change_in_data
from hydraspeed.train.state import TrainerState


def save_pretrained(
    run: Path, checkpoint: Checkpoint, weights: Mapping[str, LazyTensor], out: Path, merge: bool
) -> None:
    # transformers would report a new head as untrained, before its weights are loaded.
    with environment({"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}):
        task, model = _as_the_run_built_them(run, TrainerState.of(checkpoint))
    _load(model, weights, checkpoint.values["extra"])
    if merge:
        if not hasattr(model, "merge_and_unload"):
            raise ConfigError(f"--merge: this run's {type(model).__name__} has no adapter to merge.")
        model = model.merge_and_unload()
    model.save_pretrained(out)
    saved = set(out.iterdir())
    for path in out.glob("*.safetensors"):  # The library leaves them to their owner alone.
        path.chmod(out.stat().st_mode & 0o666)
    for name, each in task.preprocessors().items():
        each.save_pretrained(own := out / name)
        # A second tokenizer, such as a teacher's, stays in a folder of its own.
        if not any(out / path.name in saved for path in own.iterdir()):
            saved |= {path.rename(out / path.name) for path in list(own.iterdir())}
            own.rmdir()


def _as_the_run_built_them(run: Path, state: TrainerState) -> tuple[Task, Any]:
    """The data sets first, since a model's labels or a tokenizer's words may come of them."""
    config, cpu = restore(read_config(run), run), torch.device("cpu")
    try:
        seed_everything(config["seed"], cpu)
        task = Task(config["task"], GivenTask.stored_in(run) if MARK in config["task"] else None)
        if change := _change_in_data(task, config["seed"], state):
            raise ConfigError(
                f"task: {change}, and the model's labels or tokenizer may go by it. Restore the data."
            )
        seed_everything(config["seed"], cpu)
        return task, task.build_model()
    except OSError as error:
        raise ConfigError(
            f"task: {error}. To export a model with save_pretrained, its task is built as for training."
        ) from None


def _change_in_data(task: Task, seed: int, state: TrainerState) -> str | None:
    try:
        return change_in_data(task, seed, replace(state, held_out=None))
    except (OSError, ConfigError) as error:
        complain(
            f"Warning: the model is built without its task's data, which cannot be read: {error}", "yellow"
        )
        return None


def _load(model: nn.Module, weights: Mapping[str, LazyTensor], extra: Mapping[str, Any]) -> None:
    """In the types that were trained, and with tied weights still tied."""
    state = {name: each.read() for name, each in weights.items()}
    for name, own in model.state_dict(keep_vars=True).items():
        if (
            name in state
            and own.shape == state[name].shape
            and (own.is_meta or own.dtype != state[name].dtype)
        ):
            values = state[name]
            torch.utils.swap_tensors(
                own, nn.Parameter(values, False) if isinstance(own, nn.Parameter) else values.detach()
            )
    try:
        model.load_state_dict(state | dict(extra))
    except RuntimeError as error:
        raise ConfigError(
            f"task: build_model() no longer gives the model that was trained. {error}"
        ) from None
