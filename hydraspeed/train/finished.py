"""Before a command says that its work is done already: is that still true? No rank runs here."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.stored import SUMMARY, flatten
from hydraspeed.train.saved import open_newest, saved_steps
from hydraspeed.train.state import TrainerState

if TYPE_CHECKING:
    from hydraspeed.tasks.protocol import Task


def require_its_result(settings: Settings) -> None:
    folder = Path(settings.output_dir)
    if not (checkpoints := list(saved_steps(folder).values())):
        raise ConfigError(
            f"output_dir: the run in {folder} has finished, but its checkpoints are gone. To train it again, "
            "choose a new output_dir."
        )
    # A login node is no place to read a corpus, unless there is a sign of a change.
    if settings.launch.kind == "slurm" and not _names_a_newer_file(
        settings, (folder / SUMMARY).stat().st_mtime
    ):
        return
    change = None
    # Data that is gone cannot be meant to be trained on.
    with suppress(Exception):
        change = _change_in_data(settings, TrainerState.of(open_newest(checkpoints, lambda text: None)))
    if change:
        raise ConfigError(
            f"task: {change}, and the run has finished. For this data, choose a new output_dir."
        )


def _change_in_data(settings: Settings, state: TrainerState) -> str | None:
    import torch

    from hydraspeed.data.randomness import seed_everything
    from hydraspeed.tasks.protocol import Task

    seed_everything(settings.seed, torch.device("cpu"))
    return change_in_data(Task(settings.task, settings.given_task), settings.seed, state)


def change_in_data(task: "Task", seed: int, state: TrainerState) -> str | None:
    """Since a checkpoint with this state. It builds the task's data sets."""
    from hydraspeed.data.signature import changes_in, describe_sets
    from hydraspeed.data.sources import sets_of

    sets = {split: sets_of(task, split, seed, limit=1) for split in ("train", "val")}
    for split, then in (("train", state.sources), ("val", state.held_out)):
        if then and (changes := changes_in(then, describe_sets(task, sets[split], seed, split), split)):
            return next(iter(changes.values()))
    return None


def _names_a_newer_file(settings: Settings, than: float) -> bool:
    for _, value in flatten(settings.task):
        with suppress(OSError, ValueError, RuntimeError):
            if isinstance(value, str) and value:
                path = Path(value).expanduser()
                files = [path, *path.rglob("*")] if path.exists() else path.parent.glob(path.name)
                # Not the time of modification, which a copy may keep.
                if any(each.stat().st_ctime > than for each in files):
                    return True
    return False
