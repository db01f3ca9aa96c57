"""Three ways to run a command, from the cheapest to the most real."""

import contextlib
import io
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from hydra._internal.hydra import Hydra
from safetensors.torch import load_file

from hydraspeed.cli.main import main
from tests import warm

ROOT = Path(__file__).parents[1]
COLD = (sys.executable, "-m", "hydraspeed")
TOY = ["--config-dir", str(ROOT / "tests" / "conf"), "task=toy"]


@dataclass
class Outcome:
    status: int
    output: str

    def ok(self):
        assert self.status == 0, self.output
        return self

    def printed_command(self, number=0):
        """The arguments of a command that the output offers for copying."""
        lines = [line for line in self.output.splitlines() if line.strip().startswith("python -m hydraspeed")]
        return shlex.split(lines[number])[3:]


def _note_in_history(words):
    """In a file, which the ranks can reach too."""
    with Path(os.environ.get("HYDRASPEED_TEST_HISTORY", os.devnull)).open("a", errors="replace") as file:
        print(*words, file=file)


def _composing_once(words):
    """Hydra spends a third of a short command on a first composition, to see whether a config asks for a sweep."""
    if any(re.search("autotune=|experiment=|hydra[./]|--config-name|^-cn", str(word)) for word in words):
        return contextlib.nullcontext()
    return mock.patch.object(Hydra, "get_mode", return_value=None)


def here(*words):
    """In this process. A command that launches ranks is quicker with `run`."""
    _note_in_history(words)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), _composing_once(words):
        status = main([str(word) for word in words])
    return Outcome(status, output.getvalue())


def on(group, *words):
    """On warm ranks, as under torchrun."""
    first, *others = group.run(here, *words)
    assert all(other.status == first.status for other in others), first.output
    return first


class Process:
    """As a user would. Leaving the block checks that none of its processes is left.

    It is forked with its imports done, unless it has a `program` or an `env`, which libraries read as they load.
    Otherwise `clocks` can shorten its fixed waits, as in {"disk.FULL_DISK_S": 1}.
    """

    def __init__(self, *words, cwd=None, program=None, env=None, clocks=()):
        _note_in_history(words)
        words, self._mark = list(map(str, words)), secrets.randbits(60)
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (`__exit__` closes it)
        variables = os.environ | {"HYDRASPEED_TEST_MARK": str(self._mark)} | (env or {})
        if program is None and env is None:
            command = partial(warm.be_the_program, words, self._output.name, self._mark, dict(clocks))
            self._poll, pid = warm.fork(command, cwd, variables)
        else:
            assert not clocks
            with Path(self._output.name).open("a") as output:
                started = subprocess.Popen(
                    [*(program or COLD), *words],
                    cwd=cwd,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            self._poll, pid = started.poll, started.pid
        self.process = psutil.Process(pid)
        self._status = None

    def finish(self):
        while self._status is None:
            time.sleep(0.02)
            self._status = self._poll()
        self._output.seek(0)
        return Outcome(self._status, self._output.read())

    def offspring(self, **variables):
        """The live processes that came of the command, and were started with `variables`."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                # A fork shows the environment of its ancestor, so a warm command marks a limit that nothing uses.
                environment = process.environ()
                if (
                    environment
                    and variables.items() <= environment.items()
                    and str(self._mark)
                    in (environment.get("HYDRASPEED_TEST_MARK"), str(process.rlimit(psutil.RLIMIT_LOCKS)[0]))
                ):
                    found.append(process)
        return found

    def rank(self, number):
        """Its oldest process by that name, or None."""
        for process in self.offspring():
            with contextlib.suppress(psutil.Error):
                if process.name() == f"hydraspeed:{number}" != process.parent().name():
                    return process
        return None

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                wait_for(lambda: not self.offspring(), 15)
        finally:
            for process in [self.process, *self.offspring()]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.finish()
            self._output.close()


def run(*words, **options):
    with Process(*words, **options) as process:
        return process.finish()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.05)
    return result


def _strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def lines(path):
    return (
        [_strict(line) for line in path.read_text().splitlines(True) if line[-1] == "\n"]
        if path.exists()
        else []
    )


def metrics(folder):
    return lines(folder / "metrics.jsonl")


def trials(folder):
    return lines(folder / "trials.jsonl")


def summary(folder):
    return _strict((folder / "summary.json").read_text())


def weights(folder, *flags):
    here("export", folder, folder / "exported", *flags).ok()
    return load_file(folder / "exported" / "model.safetensors")


def losses(folder):
    return [(line["step"], line["train/loss"], line.get("val/loss")) for line in metrics(folder)]


def assert_same_run(first, second):
    assert losses(first) == losses(second)
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
