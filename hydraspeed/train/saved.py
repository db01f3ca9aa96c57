"""Finds the checkpoints in a folder that a user names. Imports no torch, as a login node uses it too."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hydraspeed import disk, ownership
from hydraspeed.errors import CheckpointError, ConfigError
from hydraspeed.migrations import read_stored
from hydraspeed.stored import LATEST, MANIFEST, RECORD, SUMMARY
from hydraspeed.train.monitor import logged_best

if TYPE_CHECKING:
    from hydraspeed.comm.world import World
    from hydraspeed.engine.checkpoint.reader import Checkpoint

T = TypeVar("T")


def saved_steps(run: Path) -> dict[int, Path]:
    """Newest first. A checkpoint gets its name only when it is whole."""
    if not disk.exists_now(run / "checkpoints"):
        return {}
    matches = (
        (re.fullmatch(r"step-(\d+)", path.name), path) for path in (run / "checkpoints").glob("step-*")
    )
    steps = ((int(match[1]), path) for match, path in matches if match)
    return {
        step: path for step, path in sorted(steps, reverse=True) if not ownership.holds_only_users_files(path)
    }


def newest_whole(paths: list[Path], load: Callable[[Path], T], warn: Callable[[str], None]) -> T:
    for path, older in zip(paths, [*paths[1:], None], strict=True):
        try:
            return load(path)
        except CheckpointError as error:
            if older is None:
                raise
            warn(f"{error} Going back to {older.name}.")
    raise ValueError("There is no checkpoint to choose from.")


def open_newest(paths: list[Path], warn: Callable[[str], None], world: "World | None" = None) -> "Checkpoint":
    from hydraspeed.engine.checkpoint.reader import Checkpoint

    try:
        return newest_whole(paths, lambda path: Checkpoint(path, world), warn)
    except CheckpointError as error:
        raise ConfigError(str(error)) from None


def _multirun_summary(folder: Path) -> dict[str, Any]:
    """Empty for any other folder. One that is no run's may hold anything under these names."""
    if ownership.has_record(folder) and read_stored(folder / RECORD)["kind"] == "multirun":
        return read_stored(folder / SUMMARY) or {"error": "it is still going, or was killed"}
    return {}


def winning_overrides(folder: Path) -> list[str] | None:
    """None unless it is the folder of a multirun with a winner."""
    return (_multirun_summary(folder).get("best") or {}).get("overrides")


def run_in(folder: Path) -> Path:
    """The folder, the run that has followed the sweep in it, or the winner of the multirun."""
    if winner := _multirun_summary(folder).get("best"):
        return folder / Path(winner["folder"]).name
    return folder / "train" if not saved_steps(folder) and saved_steps(folder / "train") else folder


def runs_around(path: Path) -> list[Path]:
    """Where the run may be that `init.path` names: by its folder, or by a checkpoint or a file in it."""
    return [run_in(path), *path.parents[:2]]


def checkpoints_in(folder: Path, which: str | None = None) -> list[Path]:
    """Of a run, or of a folder that the library has saved to. For `last`, older ones follow in case of damage.

    That is the default, but for a multirun: there it is the one that has won.
    """
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder.")
    if (multirun := _multirun_summary(folder)) and not multirun.get("best"):
        raise ConfigError(
            f"The multirun in {folder} has no winner: {multirun.get('error')}. Run its command again to finish it, or "
            f"name one job, such as {folder / '0'}."
        )
    if which is None and multirun:
        return [_winning(run_in(folder), multirun["best"]["step"])]
    which = "last" if which is None else which
    if not re.fullmatch(r"last|best|[0-9]{1,18}", which):
        raise ConfigError(f"--checkpoint: must be last, best or a step's number, not {which!r}.")
    if steps := saved_steps(run := run_in(folder)):
        return list(steps.values()) if which == "last" else [_chosen(run, steps, which)]
    if (folder / LATEST).is_file() or (folder / MANIFEST).is_file():
        if which != "last":
            raise ConfigError(
                f"--checkpoint {which}: {folder} is not a run's output_dir. Name the checkpoint's folder."
            )
        return [folder / (folder / LATEST).read_text().strip() if (folder / LATEST).is_file() else folder]
    hint = (
        f" For a multirun, run its command again to rank the jobs, or name one, such as {folder / '0'}."
        if (folder / "0").is_dir()
        else ""
    )
    raise ConfigError(f"{folder} holds no checkpoint.{hint}")


def _winning(run: Path, step: int) -> Path:
    if (path := saved_steps(run).get(step)) is None:
        raise ConfigError(
            f"{run} has won with its checkpoint of step {step}, which is no longer there. To take another, name "
            "that folder."
        )
    return path


def _chosen(run: Path, steps: dict[int, Path], which: str) -> Path:
    # A killed run may have logged steps that it has not saved.
    step = logged_best(run, max(steps)).best_step if which == "best" else int(which)
    if step is None:
        raise ConfigError(f"--checkpoint best: {run} has had no validation that could pick a best step.")
    if step not in steps:
        kept = ", ".join(map(str, sorted(steps)[-20:]))
        advice = " Train with checkpoint.best=true to keep it." if which == "best" else ""
        raise ConfigError(
            f"--checkpoint {which}: {run} has no checkpoint of step {step}, only of {kept}.{advice}"
        )
    return steps[step]
