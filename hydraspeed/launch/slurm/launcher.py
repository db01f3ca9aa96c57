"""The login node's side: queue a job, and follow it through its files."""

import re
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydraspeed.config.launch import SlurmSettings
from hydraspeed.disk import LATE_FILE_S, wait_until
from hydraspeed.errors import ConfigError
from hydraspeed.launch.job import Job
from hydraspeed.launch.launcher import Launcher
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest
from hydraspeed.launch.slurm.commands import GONE, UNKNOWN, State, command, exit_status_of
from hydraspeed.launch.slurm.queue import REPORTED_FAILURE, REPORTED_STOP, is_final
from hydraspeed.launch.slurm.submission import Submission
from hydraspeed.tracking.events import Event

_MEMORY_KILL = re.compile(r"exceeded (job |step )?memory limit|oom[-_]kill|out of memory", re.IGNORECASE)
# A job that is being signalled or requeued can be missing from squeue, or look ended, for a moment.
_SETTLE_S = 3.0
_TAKEN_AWAY = ("TIMEOUT", "PREEMPTED", "NODE_FAIL")


class Slurm(Launcher):
    settings: SlurmSettings
    queues = True

    def __init__(self, settings: SlurmSettings, loader_workers: int) -> None:
        for program in ("sbatch", "srun", "squeue"):
            if shutil.which(program) is None:
                raise ConfigError(
                    f"launch=slurm needs SLURM's {program}, which is not on the PATH. Run the command on a "
                    "cluster's login node, or use launch=local."
                )
        super().__init__(settings)
        self.loader_workers = loader_workers
        # All that this command has queued. A multirun's launchers share the list.
        self.submissions: list[Submission] = []
        self._show: Callable[[Event], None] = lambda event: None

    @property
    def ranks_per_node(self) -> int:
        return self.settings.ranks

    def submit(self, job: Job) -> None:
        # While a multirun has jobs waiting, one more would exceed launch.max_jobs.
        waiting = [
            each
            for each in self.submissions
            if any(state.name == "PENDING" for state in each.live().values())
        ]
        with _queueing(self.submissions):
            self.submissions.append(
                Submission([job], self.settings, self.loader_workers, job.folder, after=waiting)
            )
            self.submissions[-1].record()
        self.take_over(job, self.submissions[-1], 0)

    def take_over(self, job: Job, submission: Submission, index: int) -> None:
        self._submission, self._id = submission, submission.job_ids[index]
        self._files = submission.files[self._id]
        self._progress_when_queued = job.progress()

    def wait(self, job: Job, show: Callable[[Event], None]) -> Outcome | None:
        # Not through the job's file of events: appends from several hosts overwrite each other on NFS.
        self._show = show
        with StopRequest() as stop:
            outcome = self._wait_and_resubmit(job, stop)
            if stop.signal not in (0, signal.SIGHUP):
                self._cancel_all(stop)
        self.signal = stop.signal
        return outcome

    def withdraw(self) -> None:
        _cancel(self.submissions)
        self.submissions.clear()

    def _say(self, text: str, kind: str = "note") -> None:
        self._show({"kind": kind, "text": text})

    def _wait_and_resubmit(self, job: Job, stop: StopRequest) -> Outcome | None:
        while True:
            self._say(f"SLURM job {self._id} is queued. Its logs will be in {job.folder / 'logs'}")
            if not self.settings.wait or (state := self._follow(stop)) is None:
                return None
            if not self._await_files(job, state, stop):
                return Outcome(
                    "error",
                    f"SLURM job {self._id} has ended, but its results do not show on this host. "
                    f"Is {job.folder} on a file system that all nodes share?",
                )
            reported = self._files.read_outcome()
            outcome = self._explain(job, state, reported, stop)
            if outcome is reported:
                return outcome
            if stop.signal or not self._should_resubmit(job, state, reported, outcome):
                job.conclude(outcome)
                return outcome
            command(
                "scancel", self._id
            )  # Should SLURM still mean to requeue it, two jobs would share the folder.
            self.submit(job)

    def _follow(self, stop: StopRequest) -> State | None:
        """The state that the job ends in, or None if it is left running."""
        shown, began = None, time.monotonic()
        while stop.signal != signal.SIGHUP:
            if stop.signal:
                return self._submission.state_of(self._id) if self._cancel_all(stop) else None
            state, reported = self._submission.state_of(self._id), self._files.read_outcome()
            if state.ended and (is_final(reported) or self._submission.ended_for_s(self._id) >= _SETTLE_S):
                return state
            if state != shown and not state.ended and state.name != "COMPLETING":
                self._say(
                    f"SLURM job {self._id}: {state.name}" + (f" ({state.reason})" if state.reason else "")
                )
                shown = state
            # Ever rarer, to spare the controller, but at once when the job or the user has news.
            ending = state.ended or (reported is not None and state.name != "PENDING")
            pause_s = 0.25 if ending else min(30, 1 + (time.monotonic() - began) / 60)
            self._pause(pause_s, reported, stop)
        return None

    def _pause(self, seconds: float, known: Outcome | None, stop: StopRequest) -> None:
        wait_until(lambda: stop.signal or self._files.read_outcome() != known, seconds)

    def _cancel_all(self, stop: StopRequest) -> bool:
        """Has running jobs save, and waits for their end. False if SLURM does not confirm it."""
        saved_by = time.monotonic() + self.settings.timeout_s + 60
        while live := {each: states for each in self.submissions if (states := each.live())}:
            gently = stop.interrupts < 2 and time.monotonic() < saved_by
            for submission in live:
                submission.cancel(gently)
            silent = any(state.name == UNKNOWN for states in live.values() for state in states.values())
            if silent or time.monotonic() > saved_by + 60:
                _cancel(self.submissions)
                self._say(
                    f"SLURM has not confirmed that job {', '.join(each.id for each in live)} has ended.",
                    "warning",
                )
                return False
            time.sleep(1)
        return True

    def _await_files(self, job: Job, state: State, stop: StopRequest) -> bool:
        """Until this host sees what the job must have written. False if it is known to have, and never shows."""
        status = 0 if is_final(self._files.read_outcome()) else exit_status_of(self._id)

        def all_there() -> bool:
            reported = self._files.read_outcome()
            if is_final(reported):
                return reported is not None and (reported.kind != "done" or not job.check())
            if state.name not in ("COMPLETED", "FAILED", GONE):
                return True
            if status == REPORTED_STOP:
                return reported is not None
            return status not in (None, 0, REPORTED_FAILURE) and self._submission.has_logs(self._id)

        if stop.signal or all_there():
            return True
        self._say(f"SLURM job {self._id} has ended. Waiting for its files to show on this host.")
        wait_until(lambda: stop.signal or all_there(), LATE_FILE_S - self._submission.ended_for_s(self._id))
        return bool(stop.signal) or all_there() or status not in (0, REPORTED_FAILURE) or not job.check()

    def _explain(self, job: Job, state: State, reported: Outcome | None, stop: StopRequest) -> Outcome:
        finished = not job.check()
        if reported is not None and is_final(reported) and (finished or reported.kind != "done"):
            return reported
        if finished:
            return Outcome("done")
        if stop.signal:
            return Outcome("stopped", signal=stop.signal)
        logs = self._submission.logs(self._id)
        if state.name == "OUT_OF_MEMORY" or _MEMORY_KILL.search(logs):
            return Outcome("oom", f"SLURM killed job {self._id} for exceeding its memory (launch.mem_gb)")
        if state.name == "CANCELLED":
            return Outcome("stopped", f"the cancellation of SLURM job {self._id}", signal=signal.SIGTERM)
        if reported is not None and reported.signal != TIME_LIMIT and state.name not in _TAKEN_AWAY:
            return reported
        message = f"SLURM job {self._id} ended as {state.name} before its work was done"
        where = f"Its logs are in {self._submission.log_folder}"
        # A job that failed before its first node was up would only fail again.
        if state.name in (*_TAKEN_AWAY, "BOOT_FAIL") or self._files.has_started():
            return Outcome("lost", f"{message}. {where}")
        if not self._submission.has_logs(self._id):
            where = f"It left no log. Is {job.folder} on a file system that all nodes share?"
        return Outcome("error", f"{message}. {where}", traceback=logs[-2000:])

    def _should_resubmit(self, job: Job, state: State, reported: Outcome | None, outcome: Outcome) -> bool:
        out_of_time = state.name in ("TIMEOUT", "PREEMPTED") or (reported and reported.signal == TIME_LIMIT)
        if outcome.kind == "lost" and out_of_time and job.progress() != self._progress_when_queued:
            return True
        return outcome.status == "failed" and job.recover(outcome)

    def _count_ranks(self) -> int:
        return self.settings.nodes * self.settings.ranks


def submit_as_arrays(jobs: Sequence[tuple[Slurm, Job]], output: Path) -> list[Submission]:
    """One for each distinct `launch` setting. Together they run at most `launch.max_jobs` jobs at once."""
    groups = defaultdict(list)
    for launcher, job in jobs:
        groups[launcher.settings.model_dump_json()].append((launcher, job))
    shares = share_out(
        min(each.settings.max_jobs for each, _ in jobs), [len(each) for each in groups.values()]
    )
    submissions: list[Submission] = []
    with _queueing(submissions):
        for number, group in enumerate(groups.values()):
            submission = Submission(
                [job for _, job in group],
                group[0][0].settings,
                max(launcher.loader_workers for launcher, _ in group),
                output,
                at_once=shares[number % len(shares)],
                # With more arrays than places, one takes over another's.
                after=[submissions[number - len(shares)]] if number >= len(shares) else [],
                # None starts until SLURM has accepted them all.
                hold=len(groups) > 1,
            )
            submissions.append(submission)
            submission.record()
            for index, (launcher, job) in enumerate(group):
                launcher.submissions = submissions
                launcher.take_over(job, submission, index)
        for submission, [(launcher, _), *_] in zip(submissions, groups.values(), strict=True):
            ours = len(groups) > 1 and not launcher.settings.sbatch.get("hold")
            if ours and (answer := command("scontrol", "release", submission.id)).returncode:
                raise ConfigError(f"launch: SLURM did not release job {submission.id}: {answer.stderr}")
    return submissions


def share_out(places: int, sizes: Sequence[int]) -> list[int]:
    """How many jobs each of the first `places` arrays may run at once, in proportion to its size."""
    shares = [1] * min(places, len(sizes))
    for _ in range(min(places, sum(sizes)) - len(shares)):
        shares[max(range(len(shares)), key=lambda index: sizes[index] / shares[index])] += 1
    return shares


@contextmanager
def _queueing(submissions: list[Submission]) -> Iterator[None]:
    """A signal or a refusal in here leaves none of the new jobs behind."""
    before = len(submissions)
    try:
        with StopRequest() as stop:
            yield
        if stop.signal:
            raise SystemExit(128 + stop.signal)
    except BaseException:
        _cancel(submissions[before:])
        raise


def _cancel(submissions: Sequence[Submission]) -> None:
    for submission in submissions:
        submission.cancel(gently=False)
