"""SLURM's own programs, run as from a clean shell."""

import math
import os
import re
import subprocess
from functools import cache
from typing import NamedTuple

GONE = "GONE"
UNKNOWN = "UNKNOWN"
_ENDED = {
    *(GONE, "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
# Filters such as SQUEUE_PARTITION would hide our jobs, and SCANCEL_INTERACTIVE would wait for an answer.
_DEFAULTS_OF_THE_USER = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_")


class State(NamedTuple):
    name: str
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.name in _ENDED


class States(NamedTuple):
    """Of a job, or of an array's jobs."""

    listed: dict[str, State]
    otherwise: State

    def of(self, job_id: str) -> State:
        return self.listed.get(job_id, self.otherwise)


def command(*arguments: str) -> subprocess.CompletedProcess[str]:
    clean = {name: value for name, value in os.environ.items() if not name.startswith(_DEFAULTS_OF_THE_USER)}
    try:
        # In a session of its own, so that the user's Ctrl-C does not end it half-way.
        return subprocess.run(
            arguments, capture_output=True, text=True, timeout=60, start_new_session=True, env=clean
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 1, "", str(error))


def array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def states_in(array_id: str) -> States:
    """From squeue, since sacct needs a database that not every cluster has."""
    answer = command(
        "squeue", "--noheader", "--array", "--states=all", f"--jobs={array_id}", "--format=%i|%T|%r"
    )
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return States({}, State(UNKNOWN, answer.stderr.strip()))
    rows = re.findall(r"^ *(\S+)\|(\w+)\|(.*)$", answer.stdout, re.MULTILINE)
    listed = {job_id: State(name, "" if reason == "None" else reason) for job_id, name, reason in rows}
    # Jobs of an array that were cancelled while they waited share one row.
    return States(listed, next((state for job_id, state in listed.items() if "[" in job_id), State(GONE)))


def seconds_left(job_id: str) -> float | None:
    """Of a running job, by its SLURM_JOB_ID, which may also be that of its whole array. None if SLURM does not say."""
    answer = command("squeue", "--noheader", "--states=RUNNING", f"--jobs={job_id}", "--format=%A|%L").stdout
    left = dict(re.findall(r"^ *(\d+)\|(\S+)", answer, re.MULTILINE)).get(job_id, "")
    if match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", left):
        return sum(
            int(part) * unit for part, unit in zip(match.groups("0"), (86400, 3600, 60, 1), strict=True)
        )
    return math.inf if left == "UNLIMITED" else None


def exit_status_of(job_id: str) -> int | None:
    """As a shell gives it; None if SLURM has forgotten the job."""
    match = re.search(r"\sExitCode=(\d+):(\d+)", command("scontrol", "show", "job", job_id).stdout)
    return match and (128 + int(match[2]) if int(match[2]) else int(match[1]))


@cache
def cores_for_each_gpu(partition: str | None) -> int | None:
    """The least that any of the partition's nodes has."""
    where = [f"--partition={partition}"] if partition else []
    answer = command("sinfo", "--noheader", "--exact", "--format=%c|%G", *where)
    shares = [
        int(cores) // gpus
        for cores, resources in re.findall(r"^(\d+)\|(.*)$", answer.stdout, re.MULTILINE)
        if (gpus := sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)*:(\d+)(?=[(,]|$)", resources))))
    ]
    return min(shares, default=None)
