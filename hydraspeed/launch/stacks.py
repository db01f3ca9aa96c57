"""Where a rank stands: waiting for the others in a collective, or at work of its own."""

import linecache
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.signals import StopRequest

_SAMPLE_S = 0.1
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE = str(Path(__file__).parents[1])
_FORKED_AT = f"{_PACKAGE}/launch/fork_server.py"
_COLLECTIVE = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py:"
    rf"|^{re.escape(_PACKAGE)}/engine/zero/fsdp/(unit\.py:wait|collectives\.py:_gather)$"
    rf"|^{re.escape(_PACKAGE)}/.*/(small_messages|transport|exchange|algorithms|process_groups|network|lockstep)\.py:"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def is_waiting(stack: Iterable[Frame]) -> bool:
    """A stack is innermost first."""
    frames = _outside_the_standard_library(stack)
    frame = next(frames, None)
    if frame and frame.function == "synchronize":  # For an NCCL kernel, if comm/ is what asks.
        return any(caller.file.startswith(f"{_PACKAGE}/comm/") for caller in frames)
    return bool(frame and _COLLECTIVE.search(f"{frame.file}:{frame.function}"))


def describe_line(stack: list[Frame]) -> str:
    """The innermost line of the user's own code, if there is one."""
    frames = list(_outside_the_standard_library(stack)) or stack
    theirs = [
        each for each in frames if not each.file.startswith(f"{_PACKAGE}/") and "/torch/" not in each.file
    ]
    frame = next((each for each in theirs if "-packages/" not in each.file), (theirs or frames)[0])
    source = linecache.getline(frame.file, frame.line).strip()[:120]
    return f"{frame.file}:{frame.line} in {frame.function}" + (f": `{source}`" if source else "")


def working_stack(dump: str) -> list[Frame]:
    """From faulthandler's output: the main thread's, or that of the save for which it waits."""
    stacks = [
        [
            Frame(file.encode().decode("unicode_escape", "replace"), int(line), function)
            for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', thread)
        ]
        for thread in dump.split("(most recent call first):")[1:]
    ]
    # The frames outside a rank's own are those of the process that it was forked from.
    main = list(takewhile(lambda frame: frame.file != _FORKED_AT, stacks[-1])) if stacks else []
    if any(_in_saver(frame, "wait") for frame in main):
        return next((stack for stack in stacks if any(_in_saver(frame, "_save") for frame in stack)), main)
    return main


def start_sampling(heartbeat: Heartbeat, stop: StopRequest) -> None:
    """A rank spins while it waits for NCCL, so its use of the CPU alone does not show that it is at work."""

    def sample() -> None:
        while True:
            if heartbeat.is_lenient or stop.signal:
                now = time.monotonic()
                if not is_waiting(_main_stack()):
                    heartbeat.signs.worked_at = now
                heartbeat.signs.sampled_at = now
            time.sleep(_SAMPLE_S)

    threading.Thread(target=sample, name="hydraspeed-sampler", daemon=True).start()


def _main_stack() -> Iterator[Frame]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back


def _in_saver(frame: Frame, function: str) -> bool:
    return frame.function == function and frame.file == f"{_PACKAGE}/engine/checkpoint/saver.py"


def _outside_the_standard_library(stack: Iterable[Frame]) -> Iterator[Frame]:
    for frame in stack:
        if "-packages/" in frame.file or not frame.file.startswith((_STANDARD_LIBRARY, "<frozen")):
            yield frame
