"""Coping with a cluster's disks, which show other hosts' new files late, and fill up for a while."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# NFS remembers for up to a minute that a file was not there (acdirmax in `man 5 nfs`).
LATE_FILE_S = 100.0
FULL_DISK_S = 15.0


def exists_now(path: Path) -> bool:
    """For a path that another host may have made. Listing its folder makes NFS ask the server again."""
    if path.exists():
        return True
    if path.parent != path and exists_now(path.parent):
        with suppress(OSError), os.scandir(path.parent) as entries:
            next(entries, None)
    return path.exists()


def wait_until(condition: Callable[[], object], within_s: float = LATE_FILE_S) -> bool:
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def when_there_is_room(write: Callable[[], T]) -> T:
    """For a write that the work cannot go on without. Another job's files often go as fast as they came."""
    deadline = time.monotonic() + FULL_DISK_S
    while True:
        try:
            return write()
        except OSError as error:
            if not is_full(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.5)
