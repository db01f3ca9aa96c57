"""The rows that the parts return, and how they are printed."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_TAIL_LINES, _LONGEST_LINE = 40, 240


@dataclass(frozen=True)
class Row:
    name: str
    backend: str
    status: Literal["PASS", "FAIL", "SKIP"]
    detail: str
    log: Path | None = None


class Failure(Exception):
    """Ends a part, or one row of it."""

    def __init__(self, detail: str, log: Path | None = None) -> None:
        super().__init__(detail)
        self.log = log


class Results:
    """Prints each row as it comes, and adds it to a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._seen, self._lock = path, set[Row](), threading.Lock()

    def add(self, row: Row) -> Row:
        with self._lock:
            if row not in self._seen:
                self._seen.add(row)
                print(line := f"{row.status} {row.name} ({row.backend}): {row.detail}", flush=True)
                with self._path.open("a", encoding="utf-8") as file:
                    print(line, file=file)
        return row


def print_log_tails(rows: list[Row]) -> None:
    """Each log once, under the first failing row that names it."""
    shown = set()
    for row in rows:
        if row.status == "FAIL" and row.log and row.log.exists() and row.log not in shown:
            shown.add(row.log)
            print(f"\n--- {row.name} ({row.backend}): the end of {row.log}")
            for line in row.log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]:
                print(line[:_LONGEST_LINE])


def print_table(rows: list[Row]) -> None:
    lines = [("check", "backend", "result", "detail")]
    lines += [(row.name, row.backend, row.status, row.detail) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
