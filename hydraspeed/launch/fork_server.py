"""A process that has imported torch and does nothing but fork, so that a rank starts without importing it.

A server never runs a task's code, computes or touches CUDA. So each of its children is as good as a new
process, in which CUDA and OpenMP still work.
"""

import ctypes
import gc
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from hydra.core.global_hydra import GlobalHydra

from hydraspeed.launch.environment import environment
from hydraspeed.launch.signals import StopRequest

_PR_SET_PDEATHSIG = 1
_ANSWER_S = 30.0
_EVERY_RANK_NEEDS = ("torch._dynamo", "hydraspeed.launch.rank_main", "hydraspeed.train.loop")


class ServerLost(Exception):
    """It has ended, and its children with it."""


class ForkServer:
    def __init__(self, variables: Mapping[str, str], modules: Sequence[str], may_fork: bool) -> None:
        """`variables` are added to this process's. `may_fork`: this process has run none of the user's code."""
        # Libraries read variables as they load, so a copy of this process would miss the new ones.
        as_a_copy = may_fork and variables.items() <= os.environ.items() and _is_safe_to_fork()
        if as_a_copy:
            _preload(["torch"])
        self._started_with = self._ready_with = {**os.environ, **variables}
        self._is_ready = self._has_ended = False
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        with theirs:
            self._pid = self._copy(theirs, modules) if as_a_copy else self._spawn(theirs, modules)

    def suits(self, variables: Mapping[str, str]) -> bool:
        """Whether it loads its libraries as a new process with these variables would. Certain once it is ready."""
        wanted = {**os.environ, **variables}.items()
        if not self._is_ready:
            return self._started_with.items() <= wanted
        return self._started_with.items() <= wanted <= self._ready_with.items() and self._is_alive()

    def wait_until_ready(self, timeout_s: float) -> bool:
        if not self._is_ready and self._connection.poll(timeout_s):
            # Imports set variables of their own, and this process may come to set the same.
            self._ready_with, self._is_ready = self._receive() | self._started_with, True
        return self._is_ready

    def fork(self, work: Callable[[], object]) -> int:
        """The pid of a child that does `work`, in a session of its own. It stays taken until `reap`."""
        return int(self._ask("fork", work))

    def reap(self, pid: int) -> int | None:
        """A child's exit code, which is told once. None while it lives."""
        try:
            code: int | None = self._ask("reap", pid)
        except ServerLost:
            return -signal.SIGKILL
        return code

    def close(self) -> None:
        if self._is_alive():
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._has_ended = True
        self._connection.close()
        self._output.close()

    def _is_alive(self) -> bool:
        self._has_ended = self._has_ended or bool(os.waitpid(self._pid, os.WNOHANG)[0])
        return not self._has_ended

    def _ask(self, verb: str, argument: object) -> Any:
        with suppress(OSError):  # `_receive` says what has become of it.
            self._connection.send((verb, argument))
        return self._receive()

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            if self._connection.poll(_ANSWER_S):
                return self._connection.recv()
        output = "" if self._output.closed else printed_to(self._output.fileno()).decode(errors="replace")
        self.close()
        raise ServerLost(f"the process that forks them has ended. {output[-2000:]}".strip())

    def _copy(self, theirs: Connection, modules: Sequence[str]) -> int:
        def serve() -> None:
            self._connection.close()
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
            GlobalHydra.instance().clear()  # A task may use Hydra for configs of its own.
            _serve(theirs, modules)

        return _fork(serve)

    def _spawn(self, theirs: Connection, modules: Sequence[str]) -> int:
        os.set_inheritable(theirs.fileno(), True)
        # It starts its session itself: conda's Python has no `setsid` here.
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid()), *modules],
            self._started_with,
            file_actions=[(os.POSIX_SPAWN_DUP2, self._output.fileno(), stream) for stream in (1, 2)],
        )


_server: ForkServer | None = None
_may_fork = False
_modules: Sequence[str] = ()


@contextmanager
def lifetime(may_fork: bool) -> Iterator[None]:
    """Of the server that a command's jobs and attempts share."""
    global _server, _may_fork, _modules
    outer, (_server, _may_fork) = (_server, _may_fork, _modules), (None, may_fork)
    try:
        yield
    finally:
        if _server:
            _server.close()
        _server, _may_fork, _modules = outer


def server_for(variables: Mapping[str, str], modules: Sequence[str] | None = None) -> ForkServer:
    """The running one, if it suits. A new one imports `modules`, or else what the last one did."""
    global _server, _may_fork, _modules
    _modules = _modules if modules is None else modules
    if _server and _server.suits(variables):
        return _server
    if _server:
        _server.close()
    _server, _may_fork = ForkServer(variables, [*_EVERY_RANK_NEEDS, *_modules], _may_fork), False
    return _server


def _preload(modules: Sequence[str]) -> None:
    """Import, in a way that leaves the process fit to fork."""
    # A sixth of the time would go to collections, which find next to nothing.
    gc.disable()
    try:
        # Asked the usual way, as some modules do, is_available() would leave CUDA unusable after a fork.
        with environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
            for module in modules:
                import_module(module)
    finally:
        gc.freeze()  # A collection in a child would copy every page that it looks at.
        gc.enable()


def printed_to(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def _is_safe_to_fork() -> bool:
    """Whoever else imported torch may have used it."""
    return threading.active_count() == 1 and "torch" not in sys.modules


def _fork(work: Callable[[], object]) -> int:
    parent = os.getpid()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if not (pid := os.fork()):
        _live(parent, work)
    return pid


def _live(parent: int, work: Callable[[], object]) -> NoReturn:
    """The whole life of a child. It never returns into the frames that it shares with its parent."""
    status = 1
    try:
        # The terminal's Ctrl-C is for the supervisor alone, so nothing but this would end an orphan.
        if os.getsid(0) != os.getpid():
            os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            work()
            status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _serve(connection: Connection, modules: Sequence[str]) -> None:
    def start(work: Callable[[], object]) -> None:
        connection.close()
        work()

    # SLURM signals every process of a job, and the ranks need this one while they save.
    with StopRequest(), suppress(EOFError):
        _preload(modules)
        connection.send(dict(os.environ))
        while True:
            verb, argument = connection.recv()
            if verb == "fork":
                connection.send(_fork(partial(start, argument)))
            else:
                ended, status = os.waitpid(argument, os.WNOHANG)
                connection.send(os.waitstatus_to_exitcode(status) if ended else None)


if __name__ == "__main__":
    _live(int(sys.argv[2]), partial(_serve, Connection(int(sys.argv[1])), sys.argv[3:]))
