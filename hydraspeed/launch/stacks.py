"""Reads the stacks that a hung rank dumps, for the line to show to the user."""

import linecache
import re
import sysconfig
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from hydraspeed.launch import fork_server

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE = str(Path(__file__).parents[1])


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def describe_line(stack: list[Frame]) -> str:
    """The innermost line of the user's own code, if there is one."""
    frames = list(_outside_the_standard_library(stack)) or stack
    theirs = [
        each for each in frames if not each.file.startswith(f"{_PACKAGE}/") and "/torch/" not in each.file
    ]
    frame = next((each for each in theirs if "-packages/" not in each.file), (theirs or frames)[0])
    source = linecache.getline(frame.file, frame.line).strip()[:120]
    return f"{frame.file}:{frame.line} in {frame.function}" + (f": `{source}`" if source else "")


def stack_of(thread: int, dump: str) -> list[Frame]:
    """From faulthandler's output, innermost first. The main thread's, unless `thread` is there."""
    parts = re.split(r"[Tt]hread (0x[0-9a-f]+) .*\(most recent call first\):", dump)
    texts = {int(ident, 16): text for ident, text in zip(parts[1::2], parts[2::2], strict=True)}
    frames = (
        Frame(file.encode().decode("unicode_escape", "replace"), int(line), function)
        for file, line, function in re.findall(
            r'File "(.*)", line (\d+) in (.*)', texts.get(thread, parts[-1])
        )
    )
    # The frames outside a rank's own are those of the process that it was forked from.
    return list(takewhile(lambda frame: frame.file != fork_server.__file__, frames))


def _outside_the_standard_library(stack: Iterable[Frame]) -> Iterator[Frame]:
    for frame in stack:
        if "-packages/" in frame.file or not frame.file.startswith((_STANDARD_LIBRARY, "<frozen")):
            yield frame
