"""What each node of a SLURM job runs."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import submitit

from hydraspeed.comm.network import own_addresses
from hydraspeed.config import secrets
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.disk import exists_now, wait_until
from hydraspeed.files import read_json, write_json
from hydraspeed.launch.environment import environment
from hydraspeed.launch.fork_server import lifetime, server_for
from hydraspeed.launch.job import Job
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest
from hydraspeed.launch.slurm.commands import command
from hydraspeed.launch.slurm.payload import unpack
from hydraspeed.launch.slurm.queue import REPORTED_FAILURE, REPORTED_STOP, JobFiles
from hydraspeed.tracking.events import Events

# A job whose set-up alone outlasts its time limit would otherwise be requeued for ever.
_MOST_IDLE_ALLOCATIONS = 3


def run_node(payload: bytes) -> None:
    # In place of submitit's handlers, which ignore SIGTERM and requeue before anything is saved.
    with StopRequest() as stop:
        for log in (1, 2):
            with suppress(OSError):
                os.fchmod(log, 0o600)
        job, settings, notes = unpack(payload)
        secrets.adopt(notes)
        with lifetime(may_fork=True), environment({} if settings.gpus else {"CUDA_VISIBLE_DEVICES": ""}):
            server_for(settings.env)
            status = _run(job, settings, stop)
        sys.stdout.flush()
        # No clean-up: it would wait for threads that wait for a lost node.
        os._exit(status)


def _run(job: Job, settings: SlurmSettings, stop: StopRequest) -> int:
    from hydraspeed.launch.node import NodeLost

    slurm = submitit.JobEnvironment()
    files, first = JobFiles(job.folder, slurm.job_id), slurm.global_rank == 0
    requeue = _Requeue(job, files, slurm.job_id, stop)
    try:
        outcome = _supervise(job, settings, files, stop, requeue if first else lambda: None)
    except NodeLost as error:
        print(error, file=sys.stderr)
        if not stop.signal:
            # The first node's file of events is the only one, and it may be what was lost.
            Events(job.folder, enabled=first).warn(f"{error}.")
            return 1
        outcome = Outcome("stopped", signal=stop.signal)
    if not first:
        return 0  # The first node speaks for the job.
    if outcome.kind == "stopped" and outcome.signal == TIME_LIMIT:
        requeue()
    outcome = requeue.outcome or outcome
    if requeue.outcome and outcome.status == "failed":
        job.conclude(outcome)
    files.write_outcome(outcome)
    if exists_now(files.cancel_request):
        command("scancel", slurm.job_id)
    if outcome.exit_status:
        print(outcome, file=sys.stderr)
    return {"done": 0, "stopped": REPORTED_STOP}.get(outcome.kind, REPORTED_FAILURE)


def _supervise(
    job: Job, settings: SlurmSettings, files: JobFiles, stop: StopRequest, requeue: Callable[[], None]
) -> Outcome:
    from hydraspeed.launch.node import Node, NodeLost, reach_store, serve_store
    from hydraspeed.launch.supervisor import STARTING_S, supervise

    slurm = submitit.JobEnvironment()
    address = files.address(os.environ.get("SLURM_RESTART_COUNT", "0"))
    if slurm.global_rank == 0:
        files.write_outcome(None)
        store = serve_store(alone=settings.nodes == 1)
        write_json(address, {"port": store.port, "addresses": list(own_addresses())})
    else:
        wait_until(lambda: stop.signal or exists_now(address), settings.timeout_s + STARTING_S)
        if not (found := read_json(address)):
            raise NodeLost(
                f"The first node never wrote {address}. Is the output folder on a shared file system?"
            )
        store = reach_store(slurm.hostnames[0], found["addresses"], found["port"])
    node = Node(slurm.global_rank, slurm.hostnames, settings.ranks, settings.gpus > 0, store)
    return supervise(job, settings, node, stop, requeue)


class _Requeue:
    """Acts once. SLURM then sends SIGTERM, and kills what has not ended within its KillWait."""

    def __init__(self, job: Job, files: JobFiles, job_id: str, stop: StopRequest) -> None:
        self._job, self._files, self._id, self._stop = job, files, job_id, stop
        self._progress_at_start = job.progress()
        self.outcome: Outcome | None = None

    def __call__(self) -> None:
        files = self._files
        if self.outcome or self._stop.signal not in (0, TIME_LIMIT) or exists_now(files.cancel_request):
            return
        advanced = self._job.progress() != self._progress_at_start
        idle = 0 if advanced else read_json(files.idle_count).get("idle", 0) + 1
        write_json(files.idle_count, {"idle": idle})
        problem = f"it made no progress in {idle} allocations in a row. Raise launch.time_min"
        if idle < _MOST_IDLE_ALLOCATIONS:
            Events(self._job.folder).note(
                "The job's time is nearly up, so it has saved its work and is being requeued."
            )
            self.outcome = Outcome("stopped", signal=TIME_LIMIT)
            files.write_outcome(self.outcome)
            if not (answer := command("scontrol", "requeue", self._id)).returncode:
                return
            problem = f"SLURM refused: {answer.stderr.strip()}"
        self.outcome = Outcome("error", f"The job's time is up, and it was not requeued, because {problem}.")
