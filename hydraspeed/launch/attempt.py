"""One life of a node's ranks: forks them, and tells apart a stop, a fault in the user's code, a kill and a hang."""

import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from hydraspeed.config import secrets
from hydraspeed.launch.fork_server import ForkServer
from hydraspeed.launch.hangs import HangWatch, diagnose
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.job import Job
from hydraspeed.launch.node import ANSWER_S, Node, NodeLost
from hydraspeed.launch.outcome import Outcome, first_cause
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest

_POLL_S = 0.02
# After a failure, the other ranks get this long to fail by themselves and close their W&B run.
_GRACE_S = 5.0


class Attempt:
    def __init__(
        self, job: Job, node: Node, name: str, node_folder: Path, stop: StopRequest, timeout_s: float
    ) -> None:
        self._folder = job.folder
        self._node = node
        self._name = name
        self._node_folder = node_folder
        self._stop = stop
        self._failed_flag = f"{name}/failed"
        self._heartbeats = [Heartbeat(node_folder, local_rank) for local_rank in range(node.ranks)]
        self._processes: list[psutil.Process] = []
        self._exit_codes: dict[int, int] = {}
        self._killed: set[int] = set()
        self._verdict: Outcome | None = None
        self._hung_flag = f"{name}/hung"
        self._hang_watch = HangWatch(self._heartbeats, node, name, timeout_s)
        self._kernel_kills = _kernel_kills()
        work = job, node.needs_gpu, timeout_s, secrets.notes
        (node_folder / "job").write_bytes(pickle.dumps(job.folder) + pickle.dumps(work))

    def run(self, server: ForkServer, requeue: Callable[[], None]) -> Outcome:
        """`requeue` is called as soon as the ranks have saved for the time limit."""
        if self._stop.signal:
            self._node.raise_flag(self._failed_flag)
            return Outcome("stopped", signal=self._stop.signal)
        try:
            for local_rank in range(self._node.ranks):
                variables, threads = self._variables(local_rank), _threads_for(self._node.ranks)
                pid = server.fork(
                    partial(_rank_entry_point, self._node_folder, Path.cwd(), variables, threads)
                )
                self._processes.append(psutil.Process(pid))
            self._watch(requeue)
        finally:
            self._end(server)
        if len(self._exit_codes) < self._node.ranks:
            raise NodeLost(
                f"The ranks on {self._node.name} could not be ended: one waits for a device, a disk or another node"
            )
        if signal_saved_for := self._heartbeats[0].signs.saved_for:
            return Outcome("stopped", signal=signal_saved_for)  # However they have ended since.
        outcome = self._explain()
        if outcome.status == "failed" or self._killed:
            self._node.raise_flag(self._failed_flag)
        return outcome

    def _variables(self, local_rank: int) -> dict[str, str]:
        """With those that torchrun sets, which libraries and users' code look for."""
        node, rank = self._node, self._global(local_rank)
        place = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": node.index,
            "WORLD_SIZE": node.count * node.ranks,
            "ROLE_WORLD_SIZE": node.count * node.ranks,
            "LOCAL_WORLD_SIZE": node.ranks,
            "GROUP_WORLD_SIZE": node.count,
            "MASTER_ADDR": node.store.host,
            "MASTER_PORT": node.store.port,
            "TORCHELASTIC_RUN_ID": self._name,
        }
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ, **{k: str(v) for k, v in place.items()}}

    def _watch(self, requeue: Callable[[], None]) -> None:
        """Returns when the ranks have ended, or have to be killed."""
        kill_at, forwarded = None, 0
        while live := self._live():
            # Workers hold copies of their rank's sockets, so until they go its peers cannot see that it has.
            for local_rank in range(self._node.ranks):
                if local_rank not in live:
                    self._kill(local_rank)
            if self._heartbeats[0].signs.saved_for == TIME_LIMIT:
                requeue()
            if self._stop.signal:
                if self._stop.interrupts > 1 or not all(
                    heartbeat.signs.stops_by_itself for heartbeat in self._heartbeats
                ):
                    self._verdict = Outcome("stopped", signal=self._stop.signal)
                    return
                if forwarded != self._stop.signal:
                    self._signal_all(forwarded := self._stop.signal)
            if kill_at is None and self._finds_a_hang(live):
                return
            if kill_at is None and (self._has_failed(live) or self._node.sees_flag(self._failed_flag)):
                self._node.raise_flag(self._failed_flag)
                kill_at = time.monotonic() + _GRACE_S * any(
                    heartbeat.signs.stops_by_itself for heartbeat in self._heartbeats
                )
            if kill_at is not None and time.monotonic() >= kill_at:
                return
            time.sleep(_POLL_S)

    def _live(self) -> dict[int, psutil.Process]:
        return {local_rank: each for local_rank, each in enumerate(self._processes) if _is_alive(each)}

    def _finds_a_hang(self, live: dict[int, psutil.Process]) -> bool:
        """When one node does, all look at their ranks."""
        hung = self._hang_watch.has_run_out(live, stopping=bool(self._stop.signal))
        if not hung and not self._node.sees_flag(self._hung_flag):
            return False
        self._node.raise_flag(self._hung_flag)
        ranks = {self._global(rank): (self._heartbeats[rank], process) for rank, process in live.items()}
        self._verdict = diagnose(ranks, self._folder, self._hang_watch.allowed_s)
        return True

    def _has_failed(self, live: dict[int, psutil.Process]) -> bool:
        return any(
            outcome.status == "failed" if (outcome := heartbeat.outcome) else local_rank not in live
            for local_rank, heartbeat in enumerate(self._heartbeats)
        )

    def _signal_all(self, number: int) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _kill(self, local_rank: int) -> None:
        """A rank leads a process group, which holds its loader's workers too. Until it is reaped, both ids are its."""
        process = self._processes[local_rank]
        with suppress(psutil.NoSuchProcess):
            process.kill()  # It may be too young to have its group.
        if process.is_running() or not psutil.pid_exists(process.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def _end(self, server: ForkServer) -> None:
        self._killed = set(self._live())
        deadline = time.monotonic() + ANSWER_S
        for local_rank in range(len(self._processes)):
            self._kill(local_rank)
        for local_rank, process in enumerate(self._processes):
            while (code := server.reap(process.pid)) is None and time.monotonic() < deadline:
                time.sleep(_POLL_S / 4)
            if code is not None:
                self._exit_codes[local_rank] = code

    def _explain(self) -> Outcome:
        if self._verdict and self._verdict.kind in ("hung", "lost"):
            return self._verdict  # How the ranks ended after that is our doing.
        outcomes = [self._verdict] if self._verdict else []
        for local_rank, heartbeat in enumerate(self._heartbeats):
            outcomes.append(heartbeat.outcome or self._outcome_from_exit_code(local_rank))
        return first_cause(outcomes)

    def _outcome_from_exit_code(self, local_rank: int) -> Outcome:
        rank, exit_code = self._global(local_rank), self._exit_codes[local_rank]
        if self._stop.signal:
            return Outcome("stopped", signal=self._stop.signal)
        if local_rank in self._killed:
            return Outcome("lost", "Ended, because another rank had failed", rank)
        if exit_code >= 0:
            return Outcome(
                "error", f"The rank exited with status {exit_code} before its work was done.", rank
            )
        # Dated back, because whatever the other ranks report follows from this.
        if exit_code == -signal.SIGKILL and _kernel_kills() > self._kernel_kills:
            return Outcome("oom", "killed by the kernel", rank, time=0)
        return Outcome("killed", f"killed by {signal.Signals(-exit_code).name}", rank, -exit_code, time=0)

    def _global(self, local_rank: int) -> int:
        return self._node.index * self._node.ranks + local_rank


def _rank_entry_point(node_folder: Path, cwd: Path, variables: dict[str, str], threads: int) -> None:
    # Here, because the supervisor has no use for all that a rank imports.
    from hydraspeed.launch.rank_main import main

    main(node_folder, cwd, variables, threads)


def _threads_for(ranks: int) -> int:
    """The node's cores, shared out: ranks that each took them all would spend their time switching."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores))) // ranks)


def _kernel_kills() -> int:
    with suppress(OSError, KeyError):
        return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["oom_kill"])
    return 0


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
