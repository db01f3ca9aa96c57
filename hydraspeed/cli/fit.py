"""`hydraspeed.fit`: the command `train`, from Python."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from hydraspeed.cli import arguments
from hydraspeed.cli.entry import run_hydra
from hydraspeed.cli.invocation import Invocation
from hydraspeed.config.command import Command
from hydraspeed.config.given_task import GivenTask
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.launch import fork_server
from hydraspeed.launch.environment import environment
from hydraspeed.launch.outcome import JobFailed
from hydraspeed.migrations import read_stored
from hydraspeed.stored import SUMMARY


def fit(
    overrides: Sequence[str] = (), task: Any = None, config_dir: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Do what `python -m hydraspeed train` does with these overrides, and return the summary.

    `task` is an object to train in place of the config's, and `config_dir` is `--config-dir`.
    """
    call = Invocation(_command(overrides, task, config_dir), None if task is None else GivenTask.of(task))
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        # The ranks must find the modules that the caller does.
        with (
            _own_hydra(),
            fork_server.lifetime(may_fork=False),
            environment({"PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)}),
        ):
            run_hydra(call)
    except JobFailed as failure:
        outcome = failure.outcome
        if outcome.kind == "stopped" and outcome.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        error = ConfigError if outcome.kind == "refused" else TrainingError
        raise error(f"{outcome}\n{outcome.traceback}".rstrip()) from None
    assert call.folder is not None
    summary = read_stored(Path(call.folder) / SUMMARY)
    return summary | (read_stored(Path(call.folder) / "train" / SUMMARY) if "best" in summary else {})


def _command(overrides: Sequence[str], task: Any, config_dir: object) -> Command:
    if (
        isinstance(overrides, str)
        or not isinstance(overrides, Sequence)
        or not all(isinstance(each, str) for each in overrides)
    ):
        raise ConfigError(
            f'fit() takes a list of strings, such as ["trainer.steps=10"], not {overrides!r:.80}.'
        )
    if isinstance(task, type | str):
        raise ConfigError(f"task: fit() takes an object, such as MyTask(), not {task!r:.80}.")
    command = arguments.parse(
        [*overrides, *([] if config_dir is None else ["--config-dir", str(config_dir)])]
    )
    allowed = [
        "--config-dir",
        "--config-name",
        "--config-path",
        *(["--multirun"] if command.keys & {"autotune", "search"} else []),
    ]
    if flag := next((each for each in command.flags if each.startswith("--") and each not in allowed), None):
        advice = " Call it once for each run." if flag == "--multirun" else ""
        raise ConfigError(
            f"{flag}: fit() returns the summary of one run or sweep, and does not take this flag.{advice}"
        )
    if task is not None and (keys := command.keys - command.without("task").keys):
        raise ConfigError(f"{min(keys)} has no effect on the task object that fit() was given.")
    return replace(command, has_task_object=task is not None)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application itself, and Hydra keeps its state in globals."""
    hydra, config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = hydra, config
