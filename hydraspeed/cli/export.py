"""`export DIR OUT`: the weights of one of a run's checkpoints, and what its task adds to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed.config.given_task import MARK, GivenTask
from hydraspeed.config.secrets import restore
from hydraspeed.config.target import locate
from hydraspeed.errors import ConfigError
from hydraspeed.migrations import read_config
from hydraspeed.stored import RECORD
from hydraspeed.tracking.terminal import complain, say
from hydraspeed.train.saved import checkpoints_in, open_newest
from hydraspeed.train.state import TrainerState

if TYPE_CHECKING:
    from hydraspeed.engine.checkpoint.reader import Checkpoint
    from hydraspeed.tasks.protocol import Task
    from hydraspeed.tasks.tensor_files import LazyTensor

_FILE = "model.safetensors"


def export(run: Path, out: Path, which: str, merge: bool) -> None:
    paths = checkpoints_in(run, which)
    from safetensors import SafetensorError

    checkpoint = open_newest(paths, lambda text: complain(f"Warning: {text}", "yellow"))
    if checkpoint.values["extra"]:
        complain(f"Warning: safetensors cannot hold {', '.join(checkpoint.values['extra'])}.", "yellow")
    try:
        target = _write(checkpoint, out, merge)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot write {out / _FILE}: {getattr(error, 'strerror', None) or error}."
        ) from None
    step, averaged = checkpoint.values["progress"]["steps"], checkpoint.tensors_under("average/")
    say(f"Wrote the {'averaged ' if averaged else ''}weights after step {step} to {target}")


def _write(checkpoint: "Checkpoint", out: Path, merge: bool) -> Path:
    from hydraspeed.tasks.tensor_files import write_safetensors

    weights, target = _weights_in(checkpoint), out / _FILE
    provenance = TrainerState.of(checkpoint).provenance
    # An adapter's tensors alone, under this name, would pass for a model.
    is_whole = not provenance.get("base")

    @contextmanager
    def or_just_the_weights() -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            if merge or not is_whole:
                raise
            out.mkdir(parents=True, exist_ok=True)
            write_safetensors(target, weights)
            raise ConfigError(f"{error}\nThe task's export failed, so only {target} was written.") from None

    with or_just_the_weights():
        task = _exporting_task(checkpoint.folder)
    if task and task.pretrained:
        task.pretrained.check_export(provenance, out, merge)
        out.mkdir(parents=True, exist_ok=True)
        with or_just_the_weights():
            return task.pretrained.export_lazily(weights, provenance, out, merge)
    if merge or not is_whole:
        raise ConfigError(
            "--merge, and the export of an adapter, need the output_dir of a run with task.lora."
        )
    out.mkdir(parents=True, exist_ok=True)
    before = _version(target)
    if task:
        with or_just_the_weights():
            task.export({name: each.read() for name, each in weights.items()}, out)
    if _version(target) == before:
        write_safetensors(target, weights)
    return target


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


def _version(path: Path) -> int | None:
    return path.stat().st_ctime_ns if path.exists() else None


def _exporting_task(checkpoint: Path) -> "Task | None":
    """The run's task, if it may have an export() method. Other tasks are not built, so they need no data."""
    from hydraspeed.tasks.protocol import Task

    run = checkpoint.resolve().parent.parent
    if not (run / RECORD).is_file():
        return None
    try:
        node = restore(read_config(run), run)["task"]
        if MARK in node:
            return Task(node, GivenTask.stored_in(run))
        maker = locate("task", {"_target_": node["_target_"]})
        if not isinstance(maker, type):
            return Task(node)  # What a function returns shows only when it is called.
    except (ConfigError, OSError, KeyError, TypeError) as error:
        complain(f"Warning: cannot tell whether the task has an export of its own: {error}", "yellow")
        return None
    if not callable(getattr(maker, "export", None)):
        return None
    ignored = getattr(maker, "export_ignores", ())
    return Task({key: value for key, value in node.items() if key not in ignored})
