"""Commands that start with their imports done, and are otherwise the program that a user starts."""

import atexit
import functools
import os
import signal
import sys

import psutil
import pytest

from hydraspeed.cli.main import main
from hydraspeed.launch import fork_server
from hydraspeed.launch.signals import STOP_SIGNALS

# What many tests' processes would each spend seconds on.
MODULES = [
    __name__,
    "torch._dynamo",
    "hydraspeed.cli.entry",
    "hydraspeed.launch.rank_main",
    "hydraspeed.launch.supervisor",
    "hydraspeed.train.loop",
    "wandb",
    "hypothesis",
    "transformers.models.llama.modeling_llama",
    "peft",
]


def start(*arguments):
    """A function that polls for its exit status, and its pid."""
    pid = _server().fork(functools.partial(_be_the_program, *arguments))
    return functools.partial(_server().reap, pid), pid


@functools.cache
def _server():
    server = fork_server.ForkServer({}, MODULES, may_fork=False)
    atexit.register(server.close)
    assert server.wait_until_ready(300)
    return server


def _be_the_program(words, cwd, variables, output, mark, clocks):
    psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (mark, psutil.RLIM_INFINITY))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    atexit._clear()  # What the imports have set up, such as W&B's temporary folder, serves later commands too.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, sys.path[0] = ["hydraspeed", *words], str(cwd)
    for name, seconds in clocks.items():
        pytest.MonkeyPatch().setattr(f"hydraspeed.{name}", seconds)
    # Here torch has been imported, but just as the program would have.
    fork_server._is_safe_to_fork = lambda: True
    status = main()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
