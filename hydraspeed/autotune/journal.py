"""Every measurement of a sweep, on disk as it comes, so that none is made twice."""

import signal
from collections import defaultdict, deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.evidence import Result, Status
from hydraspeed.disk import when_there_is_room
from hydraspeed.files import append_line, read_lines
from hydraspeed.launch.job import log_path
from hydraspeed.launch.outcome import Outcome
from hydraspeed.stored import JOURNAL

Key = tuple[int, int, bool]


def key_of(candidate: Candidate, rehearse: bool) -> Key:
    return candidate.variant, candidate.mbs, rehearse


def result_of(outcome: Outcome, folder: Path) -> Result:
    """A SIGKILL counts as running out of memory: that is how the kernel and SLURM enforce it."""
    status: Status = "timeout" if outcome.kind == "hung" else "failed"
    if outcome.kind == "oom" or outcome.signal == signal.SIGKILL:
        status = "oom"
    return Result(status, str(outcome).splitlines()[0][:400], log=str(log_path(folder, outcome.rank or 0)))


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL

    def note(self, **fields: Any) -> None:
        when_there_is_room(lambda: append_line(self._path, fields, private=True))

    def begin(self, key: Key) -> None:
        self.note(trial=key)

    def record(self, key: Key, result: Result) -> None:
        self.note(trial=key, result=asdict(result))

    def unfinished(self) -> Key | None:
        """The trial that the ranks were in when they ended."""
        last = deque(read_lines(self._path), maxlen=1)
        return tuple(last[0]["trial"]) if last and last[0].keys() == {"trial"} else None

    def results(self) -> dict[Key, deque[Result]]:
        found: dict[Key, deque[Result]] = defaultdict(deque)
        for line in read_lines(self._path):
            if "result" in line:
                found[tuple(line["trial"])].append(Result(**line["result"]))
        return found

    def first(self, name: str) -> Any:
        return next((line[name] for line in read_lines(self._path) if name in line), None)
