"""The command that this process is running. Hydra hands its plugins the overrides, and nothing else."""

import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from hydraspeed.config.command import Command
from hydraspeed.config.given_task import GivenTask


def _new_folder() -> str:
    # With a random end, since commands that start in the same second must not resume each other.
    return f"outputs/{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"


@dataclass
class Invocation:
    command: Command = field(default_factory=Command)
    task: GivenTask | None = None
    # For a command that names no output_dir.
    new_folder: str = field(default_factory=_new_folder)
    # The output folder, once the config has been composed.
    folder: str | None = None
    # What its jobs' Hub models have resolved to.
    commits: dict[tuple[str, str | None], str] = field(default_factory=dict)
    # Only Hydra's return shows that a sweeper has handed over its last job.
    at_end: Callable[[], object] = lambda: None


CURRENT: ContextVar[Invocation] = ContextVar("invocation")
_OUTSIDE = Invocation()


def get() -> Invocation:
    return CURRENT.get(_OUTSIDE)


def current() -> Command:
    return get().command
