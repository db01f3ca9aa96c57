"""A W&B run on a thread of its own, so that a slow or absent service never holds up the work."""

import os
import queue
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from hydraspeed.config.credentials import Secrecy, find, mask
from hydraspeed.config.schema import WandbSettings
from hydraspeed.config.secrets import scrub
from hydraspeed.tracking.events import Events

_CONNECT_TIMEOUT_S = 20
FINISH_TIMEOUT_S = 60
_LABELS = {"name": "WANDB_NAME", "group": "WANDB_RUN_GROUP", "tags": "WANDB_TAGS", "notes": "WANDB_NOTES"}

Action = Callable[[Any], object]


def wandb_mode(settings: WandbSettings) -> str:
    return os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode


class WandbRun:
    def __init__(self, settings: WandbSettings, folder: Path, events: Events, **identity: Any) -> None:
        """`identity` holds further arguments of `wandb.init` (the id, the config), and defaults for the labels."""
        for label, variable in _LABELS.items():
            if getattr(settings, label) is not None or os.environ.get(variable):
                identity[label] = getattr(settings, label)  # W&B reads its variable in place of None.
        identity |= {label: _without_credentials(label, identity.get(label)) for label in _LABELS}
        self._mode = wandb_mode(settings)
        self._arguments = {"project": settings.project, "entity": settings.entity, "dir": folder, **identity}
        self._events = events
        self._actions: queue.SimpleQueue[Action | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hydraspeed-wandb", daemon=True)
        self._exit_code = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if self._thread.is_alive():
            self._exit_code = int(kind is not None)
            self._actions.put(None)
            self._thread.join(FINISH_TIMEOUT_S)
            if self._thread.is_alive():
                self._events.warn(
                    f"W&B has not finished. Upload the rest with `wandb sync` in {self._arguments['dir']}."
                )

    def do(self, action: Action) -> None:
        """Have `action` called with the run, in turn. The first call starts the run."""
        if self._mode != "disabled" and self._thread.ident is None:
            # Imported here and not on the thread, where it would slow the steps that are being timed.
            import wandb  # noqa: F401

            self._thread.start()
        if self._thread.is_alive():
            self._actions.put(action)

    def _serve(self) -> None:
        try:
            with _without_slurms_secrets():
                run = self._start()
            try:
                while action := self._actions.get():
                    action(run)
            except Exception:
                with suppress(Exception):
                    run.finish(exit_code=1)
                raise
            run.finish(exit_code=self._exit_code)
        except Exception as error:
            self._events.warn(f"Continuing without W&B, which failed: {error}")

    def _start(self) -> Any:
        import wandb

        # A parent process's service may be gone or on another node, and `teardown` would not free an id in it.
        os.environ.pop("WANDB_SERVICE", None)
        options = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_CONNECT_TIMEOUT_S,
            # W&B would send what is not committed, a config's secrets included, and the remote's user name.
            save_code=False,
            git_remote_url=_git_remote(self._arguments["dir"]),
        )
        if self._mode == "online":  # Over WANDB_MODE, under which login() would not even look.
            options.mode = "online"
        wandb.setup(options)
        # init() would hand back a run that is still open. An offline one needs `resume` for `wandb sync`.
        arguments: dict[str, Any] = dict(
            self._arguments, resume="allow", reinit="create_new" if wandb.run else "default"
        )
        if self._mode not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    run = wandb.init(mode="online", settings=options, **arguments)
                    self._events.emit("facts", rows=[["W&B", run.url]])
                    return run
                if self._mode == "online":
                    self._events.warn("W&B is set to online, but you are not logged in. Run `wandb login`.")
            except Exception as error:
                self._events.warn(f"W&B cannot be reached, so this run is kept offline: {error}")
                wandb.teardown()  # The failed attempt still holds the run's id.
        run = wandb.init(mode="offline", settings=options, **arguments)
        self._events.emit(
            "facts", rows=[["W&B", "offline, in wandb/ under the output folder (`wandb sync` uploads it)"]]
        )
        return run


def _without_credentials(label: str, value: Any) -> Any:
    """Only what surely is one, in a name: runs whose ids were hidden would fall into one group."""
    if isinstance(value, list):
        return [_without_credentials(label, each) for each in value]
    if value is None:
        return None
    return scrub(value) if label == "notes" else mask(value, list(find(value, Secrecy.CERTAIN)))


def _git_remote(folder: Path) -> str | None:
    """That of the repository in which W&B looks, as far as it names the place."""
    words = ["git", "config", "--get", f"remote.{os.environ.get('WANDB_GIT_REMOTE', 'origin')}.url"]
    with suppress(OSError, subprocess.SubprocessError):
        url = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip()
        return os.environ.get("WANDB_GIT_REMOTE_URL") or re.sub(r"(?<=://).*@|[?#].*", "", url) or None
    return None


@contextmanager
def _without_slurms_secrets() -> Iterator[None]:
    """W&B's service records each SLURM_ variable that it is started with."""
    names = ["SLURM_JWT", "SLURM_EXPORT_ENV"]
    taken = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(taken)
