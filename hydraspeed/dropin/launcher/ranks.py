"""Starts a script's ranks on this machine."""

import os
import signal
import socket
import sys
from pathlib import Path

from hydraspeed.comm.network import LOOPBACK
from hydraspeed.dropin.launcher.flags import Launch


def place_of(rank: int, size: int, port: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
    }


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def shared_variables(launch: Launch) -> dict[str, str]:
    assert launch.ranks is not None
    return launch.variables | {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, _cores() // launch.ranks)),
        # As DeepSpeed's launcher has it, so that a script in a subfolder finds the project's packages.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])),
    }


def start_ranks(launch: Launch) -> int:
    """The status of the one that has failed first. The others are then ended."""
    from torch.distributed.elastic.multiprocessing import (
        DefaultLogsSpecs,
        SignalException,
        Std,
        start_processes,
    )

    size, port, shared = launch.ranks or 1, free_port(), shared_variables(launch)
    ranks = start_processes(
        "exec",
        sys.executable,
        {rank: ("-u", "-m", "hydraspeed", "exec", *launch.words_of(rank)) for rank in range(size)},
        {rank: place_of(rank, size, port) | shared for rank in range(size)},
        DefaultLogsSpecs(launch.log_folder, Std.ALL) if launch.log_folder else DefaultLogsSpecs(os.devnull),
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
