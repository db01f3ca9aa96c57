"""Exports an own task's model with its `save_pretrained`, as Hugging Face's libraries have it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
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
from hydraspeed.tracking.terminal import complain, say
from hydraspeed.train.finished import change_in_data
from hydraspeed.train.rebuilt import fingerprint
from hydraspeed.train.state import TrainerState

_ADAPTER = "adapter_model.safetensors"
_USUAL_NAMES = ("processor", "tokenizer")


def save_pretrained(
    run: Path, checkpoint: Checkpoint, weights: Mapping[str, LazyTensor], out: Path, merge: bool
) -> None:
    # transformers would report a new head as untrained, before its weights are loaded.
    with environment({"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}):
        task, model = _as_the_run_built_them(run, TrainerState.of(checkpoint))
    changed = _load(model, weights, checkpoint.values["extra"])
    if merge:
        if not hasattr(model, "merge_and_unload"):
            raise ConfigError(f"--merge: this run's {type(model).__name__} has no adapter to merge.")
        model = model.merge_and_unload()
    try:
        model.save_pretrained(str(out))
    except (OSError, SafetensorError):
        raise
    except Exception as error:
        raise ConfigError(
            f"task: the model's save_pretrained() has failed: {type(error).__name__}: {error}"
        ) from None
    for path in out.glob("*.safetensors"):  # The library leaves them to their owner alone.
        path.chmod(out.stat().st_mode & 0o666)
    if (out / _ADAPTER).exists():
        _require_all_that_was_learnt(changed, out / _ADAPTER)
    _save_preprocessors(task.preprocessors(), out)


def _require_all_that_was_learnt(changed: Mapping[str, list[int]], adapter: Path) -> None:
    """By value, since peft saves under other names."""
    saved = [fingerprint([each]) for each in load_file(adapter).values()]
    if lost := next((name for name, each in changed.items() if each not in saved), None):
        raise ConfigError(
            f"task: {lost} has changed in training, and is no part of the adapter. Export with --merge, or in a new "
            "run name its module in peft's modules_to_save."
        )


def _save_preprocessors(named: Mapping[str, Any], out: Path) -> None:
    """Where several have the same files, only one with the usual name is taken for the model's own."""
    files = {}
    for name, each in named.items():
        each.save_pretrained(str(out / name))
        files[name] = {path.name for path in (out / name).iterdir()}
    for name in sorted(named, key=lambda name: (name not in _USUAL_NAMES, name)):
        rivals = (own for other, own in files.items() if other != name and name not in _USUAL_NAMES)
        if any(files[name] & own for own in rivals) or any((out / each).exists() for each in files[name]):
            say(f"The task's {name} is in the folder of that name.")
        else:
            for each in files[name]:
                (out / name / each).rename(out / each)
            (out / name).rmdir()


def _as_the_run_built_them(run: Path, state: TrainerState) -> tuple[Task, Any]:
    """The data sets first, since a model's labels or a tokenizer's words may come of them."""
    config, cpu = restore(read_config(run), run), torch.device("cpu")
    try:
        seed_everything(config["seed"], cpu)
        task = Task(config["task"], GivenTask.stored_in(run) if MARK in config["task"] else None)
        if change := _change_in_data(task, config["seed"], state):
            raise ConfigError(
                f"task: {change}, and the model's labels or tokenizer may depend on it. Restore the data."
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


def _load(
    model: nn.Module, weights: Mapping[str, LazyTensor], extra: Mapping[str, Any]
) -> dict[str, list[int]]:
    """In the types that were trained, and with tied weights still tied. Returns a fingerprint of each that changes."""
    state = {name: each.read() for name, each in weights.items()}
    built = model.state_dict(keep_vars=True)
    changed = {
        name: fingerprint([each])
        for name, each in state.items()
        if name in built and (built[name].is_meta or not torch.equal(built[name].to(each), each))
    }
    for name, own in built.items():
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
    return changed
