"""What a job has to say to the person who started it.

Ranks append to a file and the command follows that file, so a local job and one on a cluster look the same.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydraspeed.config.secrets import scrub
from hydraspeed.disk import exists_now
from hydraspeed.files import Appender, parse_line, read_lines

Event = dict[str, Any]
_MOST_WARNINGS = 50


def _path(folder: Path) -> Path:
    return folder / "logs" / "events.jsonl"


class Events:
    def __init__(self, folder: Path, enabled: bool = True) -> None:
        self._path = _path(folder)
        self._file = Appender(self._path, private=True) if enabled else None

    def emit(self, kind: str, **fields: Any) -> None:
        if self._file is not None:
            # Progress that had to wait would be out of date.
            events = [] if kind == "progress" and self._file.is_behind else [{"kind": kind, **fields}]
            with suppress(OSError):  # A message is not worth a run.
                self._file.append(*events)

    def flush(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.flush()

    def note(self, text: str) -> None:
        self.emit("note", text=text)

    def warn(self, text: str) -> None:
        self.emit("warning", text=text)

    def warnings(self) -> list[str]:
        """Of all attempts, each once, as others may read them."""
        with suppress(OSError):
            texts = (event["text"] for event in read_lines(self._path) if event.get("kind") == "warning")
            return list(map(scrub, dict.fromkeys(texts)))[-_MOST_WARNINGS:]
        return []


class Follower:
    """Reads the events that are written from now on."""

    def __init__(self, folder: Path) -> None:
        self._path = _path(folder)
        self._offset = self._path.stat().st_size if self._path.exists() else 0

    def new_events(self) -> Iterator[Event]:
        if not exists_now(self._path):
            return
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file.readlines():
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if event := parse_line(line):
                    yield event

    @contextmanager
    def feeding(self, show: Callable[[Event], None]) -> Iterator[None]:
        done = threading.Event()

        def pump() -> None:
            finished = False
            while not finished:
                finished = done.wait(0.1)
                for event in self.new_events():
                    show(event)

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
