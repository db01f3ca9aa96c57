"""Takes a job from its checked settings to its end, and tells the user how it went."""

from contextlib import ExitStack
from pathlib import Path

from hydraspeed.config.launch import SlurmSettings
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.launch.fork_server import server_for
from hydraspeed.launch.job import Job, log_path
from hydraspeed.launch.launcher import Launcher, under_torchrun
from hydraspeed.launch.lock import claim, require_free
from hydraspeed.launch.outcome import JobFailed, Outcome
from hydraspeed.tracking.events import Follower
from hydraspeed.tracking.terminal import Terminal, complain, say
from hydraspeed.tracking.wandb_run import wandb_mode


def launcher_for(settings: Settings) -> Launcher:
    if under_torchrun():
        from hydraspeed.launch.torchrun import Torchrun

        return Torchrun(settings.launch)
    if isinstance(settings.launch, SlurmSettings):
        from hydraspeed.launch.slurm.launcher import Slurm

        return Slurm(settings.launch, settings.data.workers)
    if settings.launch.kind == "debug":
        from hydraspeed.launch.in_process import Debug

        return Debug(settings.launch)
    # First, while none of the user's code has run here. Its imports then go on beside the command's checks.
    server_for(settings.launch.env, [] if wandb_mode(settings.wandb) == "disabled" else ["wandb"])
    return Launcher(settings.launch)


class Execution:
    """In two halves, so that a multirun can queue all its jobs before it waits for the first."""

    def __init__(self, job: Job, launcher: Launcher, keeps_logs: bool = True) -> None:
        self.job = job
        self._keeps_logs = keeps_logs
        self.launcher = launcher
        self._held = ExitStack()
        self._follower = Follower(job.folder)
        self.has_work = launcher.once(job.check)
        if not self.has_work:
            launcher.once(job.confirm_finished)

    def require_free(self) -> None:
        if self.has_work:
            self.launcher.once(lambda: require_free(self.job.folder))

    def claim(self) -> bool:
        """Take the folder, and set it up. False if its work is finished."""
        self.has_work = self.has_work and self.launcher.once(self._claim)
        return self.has_work

    def begin(self) -> None:
        if self.claim():
            try:
                self.launcher.submit(self.job)
            except ConfigError as refusal:
                self.job.conclude(Outcome("refused", str(refusal)))
                raise

    def finish(self) -> None:
        """Raises JobFailed after a failure or a stop."""
        job, launcher = self.job, self.launcher
        outcome: Outcome | None = Outcome("done")
        with self._held, Terminal(launcher.shows_a_bar) as terminal:
            if self.has_work:
                with self._follower.feeding(terminal.show if launcher.speaks else lambda event: None):
                    outcome = launcher.wait(job, terminal.show)
            elif launcher.speaks:
                say(f"The work in {job.folder} is already finished.")
        if outcome is None:
            say(f"The job keeps running. Its results will be in {job.folder}")
            if launcher.signal:
                raise JobFailed(Outcome("stopped", signal=launcher.signal))
        elif outcome.kind == "done":
            if launcher.speaks:
                say(job.final_message(outcome))
        else:
            self._report(outcome)
            raise JobFailed(outcome)

    def release(self) -> None:
        """In place of `finish`."""
        self._held.close()

    def _claim(self) -> bool:
        self._held.enter_context(claim(self.job.folder))
        # Again, because another command may have been at work until the lock was ours.
        has_work = self.job.check()
        if has_work:
            self.job.prepare()
        return has_work

    def _report(self, outcome: Outcome) -> None:
        if not self.launcher.speaks:
            return
        if outcome.kind == "refused":
            complain(f"Error: {outcome}")
            return
        if outcome.traceback:
            complain(outcome.traceback.rstrip(), style="")
        complain(str(outcome), style="yellow" if outcome.kind == "stopped" else "red")
        if (
            self._keeps_logs
            and outcome.rank is not None
            and (log := log_path(Path(self.job.folder), outcome.rank)).exists()
        ):
            complain(f"Its log is {log}", style="")
        complain(self.job.final_message(outcome), style="")
