"""Runs commands until a deadline, and leaves none of their processes behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.gpu_check.arguments import ROOT
from benchmarks.gpu_check.table import Failure, Row

interrupted = threading.Event()


@dataclass(frozen=True)
class Command:
    # The arguments of this Python.
    words: Sequence[object]
    log: Path
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Runner:
    """One part's folder and time limit."""

    folder: Path
    timeout_s: float
    # Keeps a row at once, so that it outlasts a command that is cut off, and returns it.
    report: Callable[[Row], Row] = lambda row: row
    _began: float = field(default_factory=time.monotonic)

    def run(
        self,
        *commands: Command,
        allowed: Sequence[int] = (0,),
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """Run the commands side by side. The first to end with another status ends the rest."""
        started: dict[subprocess.Popen[bytes], Command] = {}
        # Ranks have sessions of their own and may outlive their parents, so they are noted as they appear.
        # psutil tells each from a later process with the same id.
        family: set[psutil.Process] = set()
        try:
            self._require_time(None)
            for command in commands:
                process = _start(command)
                started[process] = command
                family.add(psutil.Process(process.pid))
            while True:
                statuses = [process.poll() for process in started]
                for status, command in zip(statuses, commands, strict=True):
                    if status is not None and status not in allowed:
                        raise Failure(_ending(status), command.log)
                if None not in statuses:
                    return
                self._require_time(commands[statuses.index(None)].log)
                family |= _descendants(list(started))
                meanwhile()
                time.sleep(0.2)
        finally:
            _kill(family | _descendants(list(started)))

    def _require_time(self, log: Path | None) -> None:
        if interrupted.is_set():
            raise Failure("interrupted", log)
        if time.monotonic() - self._began > self.timeout_s:
            raise Failure(f"the part timed out after {self.timeout_s:g} s", log)


def _start(command: Command) -> subprocess.Popen[bytes]:
    # This checkout and its Hydra plugins, whether hydraspeed is installed or not.
    path = [str(ROOT), str(ROOT / "hydraspeed" / "_plugins"), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        # Parts run side by side, and all but one have tiny models.
        "OMP_NUM_THREADS": "1",
    }
    with command.log.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, *map(str, command.words)],
            cwd=ROOT,
            env={**os.environ, **variables, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _descendants(processes: list[subprocess.Popen[bytes]]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        if process.poll() is None:
            with suppress(psutil.Error):
                found.update(psutil.Process(process.pid).children(recursive=True))
    return found


def _kill(family: set[psutil.Process]) -> None:
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    # The next part may need their GPU memory.
    psutil.wait_procs(family, timeout=3)


def _ending(status: int) -> str:
    return (
        f"exit status {status}"
        if status >= 0
        else f"killed by signal {-status} ({signal.strsignal(-status)})"
    )
