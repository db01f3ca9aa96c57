"""Shows events: with a live bar on a terminal, and as plain lines anywhere else."""

import os
import re
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from hydraspeed.tracking.events import Event

# Text from a data set or an error must not be able to steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # `| head` has seen enough, which is no reason to end the job.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _console(file: TextIO) -> Console:
    # Soft wrapping leaves long commands and paths in one piece, so that they can be copied.
    return _Console(
        file=file, soft_wrap=True, highlight=False, markup=False, emoji=False, force_jupyter=False
    )


def say(text: str, style: str = "", console: Console | None = None) -> None:
    console = console or _console(sys.stdout)
    printable = _CONTROL.sub("?", text).encode(console.encoding, "replace").decode(console.encoding)
    with suppress(OSError):  # The terminal may be gone.
        console.print(Text(printable, style=style))


def complain(text: str, style: str = "red") -> None:
    say(text, style, _console(sys.stderr))


def rate(per_second: float) -> str:
    """A large model may take many seconds for a sample."""
    return f"{per_second:.3g}" if per_second < 100 else f"{per_second:,.0f}"


class Terminal:
    def __init__(self, shows_a_bar: bool = True) -> None:
        self._shows_a_bar = shows_a_bar
        self._console = _console(sys.stdout)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
        )
        self._task: TaskID | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_bar()

    def show(self, event: Event) -> None:
        match event["kind"]:
            case "note":
                self._say(event["text"])
            case "warning":
                self._say(f"Warning: {event['text']}", "yellow")
            case "facts":
                for label, text in event["rows"]:
                    self._say(f"{label:<9}" + text.replace("\n", "\n" + " " * 9))
            case "sample":
                self._end_bar()
                self._say(event["title"], "bold")
                self._say("\n".join(f"  | {line}" for line in event["text"].splitlines()))
            case "table":
                self._end_bar()
                self._table(event["columns"], event["rows"])
            case "progress":
                self._progress(event)

    def _say(self, text: str, style: str = "") -> None:
        say(text, style, self._console)

    def _progress(self, event: Event) -> None:
        detail = event["detail"]
        if event.get("seconds_left"):
            detail += f"  {timedelta(seconds=round(event['seconds_left']))} left"
        live = self._shows_a_bar and self._console.is_interactive
        if event.get("keep") or (event.get("plain") and not live):
            self._say(f"{event['label']} {event['done']}/{event['total']}  {detail}")
        if scores := event.get("scores"):
            self._say(f"  {'  '.join(scores)}")
        if live:
            with suppress(OSError):
                if self._task is None:
                    self._task = self._bar.add_task("", detail="")
                    self._bar.start()
                fields = {"description": event["label"], "completed": event["done"], "total": event["total"]}
                self._bar.update(self._task, detail=detail, refresh=True, **fields)

    def _end_bar(self) -> None:
        if self._task is not None:
            with suppress(OSError):
                self._bar.stop()
            self._bar.remove_task(self._task)
            self._task = None

    def _table(self, columns: list[str], rows: list[list[Any]]) -> None:
        # Padded by hand: a boxed table would cut or fold the reasons, which are its point.
        cells = [columns, *([str(cell) for cell in row] for row in rows)]
        widths = [max(len(row[index]) for row in cells) for index in range(len(columns))]
        for number, row in enumerate(cells):
            line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            self._say(line.rstrip(), "" if number else "bold")
