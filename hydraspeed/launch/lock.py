"""Keeps a second command out of a folder that is in use."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydraspeed.errors import ConfigError
from hydraspeed.launch.slurm.queue import live_job


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """The kernel releases the lock when this process ends, however it ends."""
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / "logs" / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"output_dir: cannot write to {folder}: {error.strerror}.") from None
    try:
        _lock(folder, lock)
        yield
    finally:
        os.close(lock)


def require_free(folder: Path) -> None:
    """Refuse as `claim` would, but write and hold nothing."""
    with suppress(OSError), (folder / "logs" / "lock").open("r+b") as lock:
        _lock(folder, lock.fileno())


def _lock(folder: Path, lock: int) -> None:
    for path in (folder / "logs" / "events.jsonl", folder / "logs" / "slurm"):
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):
            raise ConfigError(
                f"output_dir: the logs in {folder} are another user's, and private. If their job has ended, "
                "rename logs/ to resume the run."
            )
    if job_id := live_job(folder):
        raise ConfigError(
            f"output_dir: {folder} is in use by SLURM job {job_id}. Wait for it, or scancel it."
        )
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"output_dir: {folder} is in use by another hydraspeed command.") from None
    except OSError:
        pass  # Some cluster file systems have no locks. There, jobs still exclude each other by their ids.
