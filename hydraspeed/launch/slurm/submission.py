"""One call of sbatch: a job, or an array of jobs with the same settings."""

import io
import re
import signal
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path

import submitit

from hydraspeed.config import secrets
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.disk import exists_now
from hydraspeed.errors import ConfigError
from hydraspeed.launch.environment import environment
from hydraspeed.launch.job import Job
from hydraspeed.launch.slurm.commands import GONE, State, States, array_of, command, states_in
from hydraspeed.launch.slurm.payload import pack
from hydraspeed.launch.slurm.queue import JobFiles, make_private, record_job, slurm_folder
from hydraspeed.launch.slurm.script import sbatch_parameters, setup_lines, unwanted_variables
from hydraspeed.launch.slurm.task import run_node
from hydraspeed.private.submitit import FailedJobError

_FRESH_S = 0.5


class Submission:
    def __init__(
        self,
        jobs: Sequence[Job],
        settings: SlurmSettings,
        loader_workers: int,
        output: Path,
        at_once: int = 1,
        after: Sequence["Submission"] = (),
        hold: bool = False,
    ) -> None:
        """Queues the jobs, with SLURM's own logs under `output`."""
        self.log_folder = folder = slurm_folder(output)
        if re.search(r"[%\\\x00-\x1f]", str(folder)):
            raise ConfigError(f"output_dir: SLURM cannot write logs under {output}, because of its % or \\.")
        parameters = sbatch_parameters(settings, loader_workers)
        options = parameters["additional_parameters"]
        if after:
            own = "afterany:" + ":".join(each.id for each in after)
            options["dependency"] = ",".join(map(str, filter(None, [options.get("dependency"), own])))
        if hold:
            options["hold"] = True
        payloads, withheld = pack([(job, settings, secrets.notes) for job in jobs])
        setup, withheld_lines = setup_lines(settings, folder)
        make_private(folder)
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**parameters, setup=setup, array_parallelism=at_once)
        variables = dict.fromkeys(unwanted_variables(parameters)) | withheld | withheld_lines
        # sbatch inherits this. Ctrl-C could otherwise end it when the job is queued, and its id not yet known.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # submitit prints what it also raises.
            with environment(variables), redirect_stderr(io.StringIO()):
                self.job_ids = [each.job_id for each in executor.map_array(run_node, payloads)]
        except FailedJobError as error:
            raise ConfigError(f"launch: SLURM refused the job:\n{error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        make_private(folder)
        self.id: str = array_of(self.job_ids[0])
        self.files = {
            job_id: JobFiles(job.folder, job_id) for job_id, job in zip(self.job_ids, jobs, strict=True)
        }
        self._folders = [job.folder for job in jobs]
        self._states = States({}, State(GONE))
        self._asked_at = -_FRESH_S
        self._ended_at: dict[str, float] = {}

    def record(self) -> None:
        for folder, job_id in zip(self._folders, self.job_ids, strict=True):
            record_job(folder, job_id)

    def state_of(self, job_id: str) -> State:
        if time.monotonic() > self._asked_at + _FRESH_S:
            self._states = states_in(self.id)
            self._asked_at = now = time.monotonic()
            ended = (each for each in self.job_ids if self._states.of(each).ended)
            self._ended_at = {each: self._ended_at.get(each, now) for each in ended}
        return self._states.of(job_id)

    def ended_for_s(self, job_id: str) -> float:
        """As far as SLURM's answers show."""
        return self._asked_at - self._ended_at.get(job_id, self._asked_at)

    def live(self) -> dict[str, State]:
        return {job_id: state for job_id in self.job_ids if not (state := self.state_of(job_id)).ended}

    def cancel(self, gently: bool) -> None:
        """A plain scancel leaves the ranks only SLURM's KillWait to save in."""
        if not gently:
            command("scancel", self.id)
            return
        command("scancel", "--state=PENDING", self.id)
        live = {job_id: state for job_id, state in self.live().items() if state.name != "PENDING"}
        saving = [each for each in live if live[each].name == "RUNNING" and self.files[each].has_started()]
        for job_id in saving:
            with suppress(OSError):
                self.files[job_id].cancel_request.touch()
        if saving:
            command("scancel", "--signal=TERM", *saving)
        if others := live.keys() - saving:
            command("scancel", *others)

    def has_logs(self, job_id: str) -> bool:
        return exists_now(self.log_folder / f"{job_id}_0_log.err")

    def logs(self, job_id: str) -> str:
        paths = sorted(self.log_folder.glob(f"{job_id}_*_log.err"))
        return "\n".join(path.read_text(errors="replace")[-20_000:] for path in paths)
