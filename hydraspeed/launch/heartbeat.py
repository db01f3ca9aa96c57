"""What a rank tells its node's supervisor, through files in a folder that only that node sees."""

import ctypes
import math
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import IntEnum
from pathlib import Path

from hydraspeed.files import read_json, write_json
from hydraspeed.launch.outcome import Outcome


class Activity(IntEnum):
    """In a hang, the rank with the lowest is the likeliest cause."""

    IN_USER_CODE = 0
    IN_HYDRASPEED = 1
    # In a collective, or with a device that does not finish what it was given.
    WAITING = 2


class HeartbeatState(ctypes.Structure):
    """Times are those of `time.monotonic`. All is 0 until the rank has started."""

    _fields_ = (
        ("beats", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("doing", ctypes.c_char * 96),
        # How long the ranks may go without progress, if not launch.timeout_s.
        ("allowed_s", ctypes.c_double),
        # From then on only a beat is progress. Before, so is computing or I/O by a rank that is not waiting.
        ("strict_from", ctypes.c_double),
        ("compiling", ctypes.c_bool),
        ("excused_until", ctypes.c_double),
        # When the sampler last ran, and when it last found the rank not waiting.
        ("sampled_at", ctypes.c_double),
        ("worked_at", ctypes.c_double),
        ("activity", ctypes.c_int8),
        # The thread that the sampler has looked at, if any.
        ("thread", ctypes.c_uint64),
        ("has_accelerator", ctypes.c_bool),
        # Whether the rank has work to save, and will act on a stop signal. If not, it can just be killed.
        ("stops_by_itself", ctypes.c_bool),
        # The signal that the ranks have stopped for, once all of their work is on disk.
        ("saved_for", ctypes.c_int32),
    )


class Heartbeat:
    """Shared memory, so that a beat costs a step no system call."""

    def __init__(self, folder: Path, local_rank: int) -> None:
        self._outcome = folder / f"outcome-{local_rank}.json"
        with (folder / f"heartbeat-{local_rank}").open("a+b", buffering=0) as file:
            # Written and not just mapped, since touching a hole on a full disk is a SIGBUS.
            file.write(bytes(ctypes.sizeof(HeartbeatState) - file.tell()))
            self.signs = HeartbeatState.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(HeartbeatState)))

    def begin(self, doing: str, lenient_for_s: float = math.inf, allowed_s: float = 0.0) -> None:
        """Begin a phase. `doing` ends the sentence "It is ..." in a hang's message."""
        signs = self.signs
        signs.doing, signs.allowed_s, signs.excused_until = doing.encode(), allowed_s, 0.0
        signs.strict_from = time.monotonic() + lenient_for_s
        self.beat()

    @contextmanager
    def aside(self, doing: str) -> Iterator[None]:
        """A lenient phase within another."""
        signs = self.signs
        before = signs.doing.decode(), signs.strict_from - time.monotonic(), signs.allowed_s
        self.begin(doing)
        yield
        self.begin(*before)

    def beat(self, *_: object) -> None:
        self.signs.beats += 1

    def excuse(self, seconds: float) -> None:
        """For a wait that has a deadline of its own."""
        self.signs.excused_until = time.monotonic() + seconds

    @property
    def is_lenient(self) -> bool:
        return bool(self.signs.compiling or time.monotonic() < (self.signs.strict_from or math.inf))

    def end(self, outcome: Outcome) -> None:
        write_json(self._outcome, asdict(outcome))

    @property
    def outcome(self) -> Outcome | None:
        return Outcome(**read_json(self._outcome)) if self._outcome.exists() else None
