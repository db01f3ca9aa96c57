"""Processes that start with their imports done."""

import atexit
import functools
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

from hydraspeed.cli.main import main
from hydraspeed.launch import fork_server
from hydraspeed.launch.signals import STOP_SIGNALS

# What many tests' processes would each spend seconds on.
MODULES = [
    "tests.commands",
    "tests.ranks",
    "torch._dynamo",
    "hydraspeed.cli.entry",
    "hydraspeed.launch.rank_main",
    "hydraspeed.launch.supervisor",
    "hydraspeed.train.loop",
    "wandb",
    "hypothesis",
]
# make gpu-check does without them, and no one has checked that they leave CUDA alone.
if find_spec("peft") and not torch.version.cuda:
    MODULES += ["transformers.models.llama.modeling_llama", "peft"]


def fork(work, cwd=None, variables=None):
    """A function that polls for its exit status, and its pid."""
    pid = _server().fork(
        functools.partial(_as_a_new_process, work, cwd or Path.cwd(), variables or dict(os.environ))
    )
    return functools.partial(_server().reap, pid), pid


@functools.cache
def _server():
    server = fork_server.ForkServer({}, MODULES, may_fork=False)
    atexit.register(server.close)
    assert server.wait_until_ready(300)
    return server


def _as_a_new_process(work, cwd, variables):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    atexit._clear()  # What the imports have set up, such as W&B's temporary folder, serves later ones too.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    work()


def be_the_program(words, output, mark, clocks):
    psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (mark, psutil.RLIM_INFINITY))
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv, sys.path[0] = ["hydraspeed", *words], str(Path.cwd())
    for name, seconds in clocks.items():
        pytest.MonkeyPatch().setattr(f"hydraspeed.{name}", seconds)
    # Here torch has been imported, but just as the program would have.
    fork_server._is_safe_to_fork = lambda: True
    status = main()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
