"""`exec SCRIPT`: a DeepSpeed script as it stands, with `import deepspeed` answered by the drop-in."""

import argparse
import os
import signal
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from hydraspeed.comm.discovery import adopt_place, find_place
from hydraspeed.comm.network import LOOPBACK
from hydraspeed.dropin.imports.finder import answer_deepspeed
from hydraspeed.errors import ConfigError


def exec_script(words: Sequence[str]) -> int:
    """The script's exit status. Its `sys.exit` goes through."""
    try:
        options = _prepare(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    return _launch(options.num_gpus, options.command) if options.num_gpus else _run_as_main(options.command)


def _prepare(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(words)
    if not options.command:
        parser.error("a SCRIPT is required")
    if not os.path.isfile(options.command[0]):  # noqa: PTH113
        parser.error(f"there is no file {options.command[0]!r:.200}")
    try:
        if options.num_gpus is None:
            _take_place()
        elif options.num_gpus < 1:
            parser.error(f"--num_gpus must be at least 1, not {options.num_gpus}")
        elif "LOCAL_RANK" in os.environ or find_place():
            parser.error(
                "--num_gpus starts ranks, and a launcher such as torchrun has done that. Leave one out."
            )
    except ConfigError as error:
        parser.error(str(error))
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hydraspeed exec",
        usage="hydraspeed exec [--num_gpus N] SCRIPT [ARGUMENTS]",
        allow_abbrev=False,
        description="Run a DeepSpeed script unchanged, on hydraspeed's engine.",
        epilog="For several nodes, or any other option of a launcher: torchrun ... -m hydraspeed exec SCRIPT",
    )
    parser.add_argument(
        "--num_gpus",
        type=int,
        metavar="N",
        help="start N ranks on this machine, on CPUs if it has no GPU, and pass each --local_rank; default: run "
        "in this process",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and its arguments"
    )
    return parser


def _take_place() -> None:
    """Scripts read a launcher's variables long before they call DeepSpeed."""
    adopt_place(None, needs_address=True)
    if "RANK" not in os.environ and os.environ.get("WORLD_SIZE", "1") == "1":
        os.environ.update(_variables(0, 1, _free_port()))
    # The names that only DeepSpeed's launcher has.
    for theirs, torchruns in (("LOCAL_SIZE", "LOCAL_WORLD_SIZE"), ("CROSS_RANK", "GROUP_RANK")):
        if torchruns in os.environ:
            os.environ.setdefault(theirs, os.environ[torchruns])


def _variables(rank: int, size: int, port: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
    }


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def _run_as_main(command: Sequence[str]) -> int:
    """As `python SCRIPT` does. runpy would take `__main__` away again before the script's exit handlers run."""
    path = Path(command[0]).absolute()
    sys.argv = list(command)
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(path.resolve().parent)]
    answer_deepspeed()
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__, module.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        assert error.__traceback__ is not None
        error.__traceback__ = error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _launch(size: int, command: Sequence[str]) -> int:
    """Once a rank has failed, the others are ended."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    script, *arguments = command
    port = _free_port()
    shared = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, _cores() // size)),
        # As DeepSpeed's launcher has it, so that a script in a subfolder finds the project's packages.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])),
    }
    ranks = start_processes(
        "exec",
        sys.executable,
        {
            rank: ("-u", "-m", "hydraspeed", "exec", script, f"--local_rank={rank}", *arguments)
            for rank in range(size)
        },
        {rank: _variables(rank, size, port) | shared for rank in range(size)},
        DefaultLogsSpecs(os.devnull),
    )
    try:
        result = ranks.wait(period=0.1)
    except SignalException as stop:
        ranks.close(stop.sigval)
        return 128 + stop.sigval
    finally:
        ranks.close()
    assert result is not None
    # A rank whose peer has gone raises, aborts or is ended here, so any other status is the cause.
    statuses = sorted(
        (failure.exitcode for failure in result.failures.values()),
        key=lambda status: (status == -signal.SIGTERM, status == -signal.SIGABRT, status == 1),
    )
    return next((status if status > 0 else 128 - status for status in statuses), 0)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
