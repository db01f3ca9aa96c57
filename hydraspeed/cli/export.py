"""`export DIR OUT`: the weights of one of a run's checkpoints, and what its task adds to them."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed.config.given_task import MARK, GivenTask
from hydraspeed.config.secrets import restore
from hydraspeed.config.target import locate
from hydraspeed.errors import CheckpointError, ConfigError
from hydraspeed.migrations import read_config
from hydraspeed.stored import RECORD, flatten
from hydraspeed.tracking.terminal import complain, say
from hydraspeed.train.saved import checkpoints_in, run_in, winning_overrides
from hydraspeed.train.state import TrainerState

if TYPE_CHECKING:
    from hydraspeed.cli.export_folder import ExportFolder
    from hydraspeed.engine.checkpoint.reader import Checkpoint
    from hydraspeed.tasks.protocol import Task
    from hydraspeed.tasks.tensor_files import LazyTensor

_FILE, _EXTRA_STATE = "model.safetensors", "extra_state.pt"


def export(run: Path, out: Path, which: str | None, merge: bool, force: bool) -> None:
    newest, *older = checkpoints_in(run, which)
    from safetensors import SafetensorError

    from hydraspeed.cli.export_folder import ExportFolder
    from hydraspeed.engine.checkpoint.reader import Checkpoint

    try:
        checkpoint = Checkpoint(newest)
    except CheckpointError as error:
        way_out = (
            f" --checkpoint {int(older[0].name.removeprefix('step-'))} takes the one before." if older else ""
        )
        raise ConfigError(f"{error}{way_out}") from None
    try:
        name = _write(checkpoint, ExportFolder(out, force, _sources(checkpoint.folder)), merge)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot write to {out}: {getattr(error, 'strerror', None) or error}.") from None
    step, averaged = checkpoint.values["progress"]["steps"], checkpoint.tensors_under("average/")
    say(f"Wrote the {'averaged ' if averaged else ''}weights after step {step} to {out / name}")
    if overrides := winning_overrides(run):
        say(f"They are of the winner, {run_in(run)}: {shlex.join(overrides)}")
    if extra := checkpoint.values["extra"]:
        say(f"What safetensors cannot hold is in {out / _EXTRA_STATE}: {', '.join(extra)}")


class _TaskFailed(ConfigError):
    """Its export did, which leaves the weights themselves."""


@contextmanager
def _in_the_task() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise _TaskFailed(str(error)) from None


def _write(checkpoint: "Checkpoint", folder: "ExportFolder", merge: bool) -> str:
    """Returns the name of the file that has the weights."""
    weights = _rebuilt(checkpoint) | _weights_in(checkpoint)
    provenance = TrainerState.of(checkpoint).provenance
    # An adapter's tensors alone, under a model's name, would pass for one.
    is_plain = not merge and not provenance.get("base")
    try:
        if provenance.get("saves_pretrained"):
            return _save_pretrained(checkpoint, weights, folder, merge)
        with _in_the_task():
            task = _exporting_task(checkpoint.folder, provenance.get("has_export"))
        if task and task.pretrained:
            task.pretrained.check_export(provenance, merge)
            with folder.staging() as new, _in_the_task():
                _save_extra_state(checkpoint, new)
                return task.pretrained.export_lazily(weights, provenance, new, merge).name
        if not is_plain:
            raise ConfigError(
                "--merge, and the export of an adapter, need the output_dir of a run with task.lora."
            )
        with folder.staging() as new, _in_the_task():
            if task:
                task.export({name: each.read() for name, each in weights.items()}, new)
            _save_weights(checkpoint, weights, new)
        return _FILE
    except _TaskFailed as error:
        if not is_plain:
            raise
        try:
            # Bare weights are no reason to give up a whole model.
            with folder.staging(only_if_vacant=True) as new:
                _save_weights(checkpoint, weights, new)
        except FileExistsError:
            raise error from None
        raise ConfigError(
            f"{error}\nThe task's export failed, so only {folder.path / _FILE} was written."
        ) from None


def _save_pretrained(
    checkpoint: "Checkpoint", weights: "dict[str, LazyTensor]", folder: "ExportFolder", merge: bool
) -> str:
    from hydraspeed.cli.export_pretrained import save_pretrained

    run = checkpoint.folder.resolve().parent.parent
    with folder.staging() as new, _in_the_task():
        if not (run / RECORD).is_file():
            raise ConfigError(
                f"{checkpoint.folder} is outside its run's folder, whose task has to build the model."
            )
        save_pretrained(run, checkpoint, weights, new, merge)
        return min((each.name for each in new.glob("*.safetensors")), default="")


def _save_weights(checkpoint: "Checkpoint", weights: "dict[str, LazyTensor]", out: Path) -> None:
    from hydraspeed.tasks.tensor_files import write_safetensors

    if not (out / _FILE).exists():
        write_safetensors(out / _FILE, weights)
    _save_extra_state(checkpoint, out)


def _save_extra_state(checkpoint: "Checkpoint", out: Path) -> None:
    import torch

    if checkpoint.values["extra"]:
        torch.save(checkpoint.values["extra"], out / _EXTRA_STATE)


def _sources(checkpoint: Path) -> list[Path]:
    """Whatever a task's settings may name: one of the user's can take its base model under any key."""
    with suppress(ConfigError):
        config = restore(read_config(run := checkpoint.resolve().parent.parent), run)
        values = flatten({key: config.get(key) for key in ("task", "init")})
        return [Path(os.path.expanduser(each)) for _, each in values if each and isinstance(each, str)]  # noqa: PTH111
    return []


def _weights_in(checkpoint: "Checkpoint") -> "dict[str, LazyTensor]":
    """With the moving average in place of each weight that has one."""
    weights, aliases = checkpoint.lazily("model/"), checkpoint.values["aliases"]
    for name, average in checkpoint.lazily("average/").items():
        if (source := aliases.get(name, name)) in weights:
            weights[source] = average
        elif name not in checkpoint.tensors_under("outside/"):
            raise ConfigError(f"The model's state_dict() renames {name}, so its average cannot be exported.")
    # A strict load_state_dict wants every name.
    return weights | {name: weights[source] for name, source in aliases.items()}


def _rebuilt(checkpoint: "Checkpoint") -> "dict[str, LazyTensor]":
    """The frozen weights that it has left out, from the task as its run built it."""
    if not (left_out := TrainerState.of(checkpoint).rebuilt):
        return {}
    from hydraspeed.tasks.tensor_files import LazyTensor
    from hydraspeed.train.rebuilt import build_again

    run = checkpoint.folder.resolve().parent.parent
    try:
        config = restore(read_config(run), run)
        weights = build_again(config["task"], config["seed"], left_out)
    except (ConfigError, OSError, KeyError) as error:
        raise ConfigError(
            f"{checkpoint.folder} leaves out the frozen weights that its run's task builds, and rebuilding failed: "
            f"{error}"
        ) from None
    return {name: LazyTensor(each.shape, each.dtype, each.detach) for name, each in weights.items()}


def _exporting_task(checkpoint: Path, had_export: bool | None) -> "Task | None":
    """The run's task, if it may have an export() method. Other tasks are not built, so they need no data.

    `had_export` is None for checkpoints of earlier releases.
    """
    from hydraspeed.tasks.protocol import Task

    run = checkpoint.resolve().parent.parent
    if not (run / RECORD).is_file():
        if had_export:
            raise ConfigError(
                f"{checkpoint} is outside its run's folder, whose config the task's export needs."
            )
        return None
    try:
        node = restore(read_config(run), run)["task"]
        if MARK in node:
            return Task(node, GivenTask.stored_in(run))
        maker = locate("task", {"_target_": node["_target_"]})
        if not isinstance(maker, type):
            return Task(node)  # What a function returns shows only when it is called.
    except (ConfigError, OSError, KeyError, TypeError) as error:
        if had_export:
            raise ConfigError(str(error)) from None
        complain(f"Warning: cannot tell whether the task has an export of its own: {error}", "yellow")
        return None
    if not callable(getattr(maker, "export", None)):
        return None
    ignored = getattr(maker, "export_ignores", ())
    return Task({key: value for key, value in node.items() if key not in ignored})
