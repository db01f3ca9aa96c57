"""The life of one rank, from the moment at which it is forked."""

import faulthandler
import io
import os
import pickle
import resource
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits

from hydraspeed.comm.process_groups import init_world
from hydraspeed.config import secrets
from hydraspeed.files import open_private
from hydraspeed.launch.fork_server import printed_to
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.job import log_path
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.run_job import run_job
from hydraspeed.launch.sampler import Sampler
from hydraspeed.launch.signals import DUMP_STACKS, StopRequest


class _LogFile(io.FileIO):
    """A task's print() to a full disk must not end the run."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def main(node_folder: Path, cwd: Path, variables: Mapping[str, str], threads: int) -> None:
    _reset_after_fork(cwd, variables)
    _limit_threads(threads)
    rank, heartbeat = int(os.environ["RANK"]), Heartbeat(node_folder, int(os.environ["LOCAL_RANK"]))
    with StopRequest() as stop:
        try:
            outcome = _run(node_folder, rank, heartbeat, stop)
        except BaseException as error:
            traceback.print_exc()
            outcome = Outcome("error", f"The rank could not start: {type(error).__name__}: {error}", rank)
        heartbeat.end(outcome)
        with suppress(OSError):
            sys.stdout.flush()
        # No clean-up: it would wait for collectives whose other side may be gone.
        os._exit(int(outcome.status == "failed"))


def _reset_after_fork(cwd: Path, variables: Mapping[str, str]) -> None:
    """Shed what a fork hands down and a new interpreter would not have."""
    os.chdir(cwd)
    os.environ.update(variables)
    sys.argv = [__file__]  # The command's words may hold secrets, and W&B would record them.
    np.random.seed()
    torch.default_generator.seed()
    with suppress(OSError):  # When memory runs out, the kernel should take a rank and nothing else.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(OSError):  # What `ps` and `top` show, as all ranks have one command line.
        Path("/proc/self/comm").write_text(f"hydraspeed:{variables['RANK']}")


def _limit_threads(threads: int) -> None:
    """As OMP_NUM_THREADS would have, had it been set before the libraries were loaded."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        threadpool_limits(threads, user_api="blas")
    if "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(threads, torch.get_num_threads()))


def _run(node_folder: Path, rank: int, heartbeat: Heartbeat, stop: StopRequest) -> Outcome:
    with (node_folder / "job").open("rb") as file:
        log = open_private(log_path(pickle.load(file), rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        while_importing = printed_to(2).decode(errors="replace")
        for stream in (1, 2):
            os.dup2(log, stream)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                _LogFile(stream, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
            )
            for stream in (1, 2)
        )
        sys.stderr.write(while_importing)
        faulthandler.enable()
        faulthandler.register(DUMP_STACKS)
        job, needs_gpu, timeout_s, notes = pickle.load(file)
    secrets.adopt(notes)
    # Each tensor from a loader's worker holds a file open, and a step may have thousands.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    sampler = Sampler(heartbeat, timeout_s)
    if needs_gpu and not torch.cuda.is_available():
        message = (
            f"This rank was granted a GPU, but PyTorch {torch.__version__} cannot see one. Check the driver and "
            "the modules in launch.setup, or train on CPUs with launch.gpus_per_node=0."
        )
        return Outcome("error", message, rank)
    heartbeat.begin("connecting to the other ranks")
    # The supervisor decides what counts as hung, so the groups must not.
    patience = timedelta(days=7)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=patience)
    world = init_world(patience, dist.PrefixStore(os.environ["TORCHELASTIC_RUN_ID"] + "/ranks", store))
    sampler.watch(world.device)
    return run_job(job, world, heartbeat, stop)
