"""Hydra's launcher for a multirun: all jobs are checked first, and one failure loses no other."""

import os
import resource
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import SIGHUP
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig

from hydraspeed.cli import invocation, multirun_folder
from hydraspeed.cli.arguments import as_typed
from hydraspeed.cli.compose import output_folder
from hydraspeed.cli.execute import Execution
from hydraspeed.cli.job_configs import JobConfigs
from hydraspeed.cli.train import finish_run, plan_run
from hydraspeed.config.command import Command, key_of
from hydraspeed.config.schema import Settings
from hydraspeed.config.secrets import hide_in_override
from hydraspeed.errors import ConfigError
from hydraspeed.launch.launcher import under_torchrun
from hydraspeed.launch.outcome import Outcome
from hydraspeed.search.halving import Rung
from hydraspeed.tracking.terminal import Terminal, say

T = TypeVar("T")
_MANY_JOBS, _PROGRESS_S = 20, 3.0


@dataclass
class PlannedJob:
    number: int
    overrides: Sequence[str]
    # As they may be shown and stored.
    swept: list[str]
    settings: Settings
    execution: Execution


def launch(
    context: HydraContext, config: DictConfig, jobs: Sequence[Sequence[str]], first_number: int
) -> list[JobReturn]:
    multirun = Multirun(context, config)
    planned = multirun.plan(list(enumerate(jobs, first_number)))
    multirun.begin(planned, {})
    if multirun.speaks:
        invocation.get().at_end = partial(multirun_folder.conclude, multirun.folder)
    return multirun.run(planned)


class Multirun:
    def __init__(self, context: HydraContext, config: DictConfig) -> None:
        setup_globals()
        self._context, self._config, self._configs = context, config, JobConfigs(context, config)
        self._checked: set[str] = set()
        self.speaks = not under_torchrun() or os.environ["RANK"] == "0"
        self.folder = Path(output_folder(config.output_dir))

    def plan(self, jobs: Sequence[tuple[int, Sequence[str]]], rung: Rung | None = None) -> list[PlannedJob]:
        """Refuses what can be seen to be wrong with any of them. Writes nothing."""
        planned, fixed = [], _fixed_keys(invocation.current())
        for number, overrides in _with_progress("checking job", jobs, self.speaks):
            settings, command = self._configs.settings(overrides, number), _command_of_job(overrides)
            if Path(settings.output_dir).parent != self.folder:
                raise ConfigError(
                    f"output_dir: job {number} would run in {settings.output_dir}, outside {self.folder}. A multirun "
                    "has one folder, so its name cannot depend on a swept key."
                )
            swept = [
                as_typed(hide_in_override(each)) for each in command.overrides if key_of(each) not in fixed
            ]
            labels = {"group": multirun_folder.wandb_group(self.folder)}
            labels |= {"name": " ".join(each.lstrip("+") for each in swept)} if swept else {}
            execution = plan_run(settings, command, self._checked, labels, rung)
            planned.append(PlannedJob(number, overrides, swept, settings, execution))
        return planned

    def begin(self, planned: Sequence[PlannedJob], identity: Mapping[str, Any]) -> None:
        once, jobs = planned[0].execution.launcher.once, {str(job.number): job.swept for job in planned}
        finished = {str(job.number): job.swept for job in planned if not job.execution.has_work}
        once(partial(multirun_folder.check, self.folder, finished))
        for job in planned:
            job.execution.require_free()
        once(partial(multirun_folder.begin, self.folder, jobs, identity))

    def run(self, planned: Sequence[PlannedJob]) -> list[JobReturn]:
        """One after the other, or all at once where they queue. A stop signal ends the command."""
        executions, signal, returns, leave_queued = [job.execution for job in planned], 0, [], False
        try:
            _queue([each for each in executions if each.launcher.queues], self.folder)
            for job in planned:
                work = partial(_run, job.execution, job.settings)
                if self.speaks:
                    say(f"Job {job.number}: {shlex.join(job.swept) or 'as configured'}", "bold")
                if self._config.hydra.callbacks:
                    config = self._configs.compose(job.overrides, job.number)
                    returns.append(_finish_in_hydra(self._context, config, work))
                else:
                    returns.append(_finish(job.overrides, work))
                if signal := job.execution.launcher.signal:
                    break
            leave_queued = signal in (0, SIGHUP)
        finally:
            for execution in executions:
                if not leave_queued:
                    execution.launcher.withdraw()
                execution.release()
        if signal:
            raise SystemExit(128 + signal)
        return returns


def _queue(executions: Sequence[Execution], folder: Path) -> None:
    if not executions:
        return
    from hydraspeed.launch.slurm.launcher import Slurm, submit_as_arrays

    with suppress(ValueError, OSError):  # Each folder's lock holds a file open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    claimed = []
    try:
        for execution in _with_progress("preparing job", executions, speaks=True):
            if execution.claim() and isinstance(execution.launcher, Slurm):
                claimed.append((execution.launcher, execution.job))
        if claimed:
            arrays = submit_as_arrays(claimed, folder)
            say(f"To cancel all that is queued: scancel {' '.join(each.id for each in arrays)}")
    except ConfigError as refusal:
        for _, job in claimed:
            job.conclude(Outcome("refused", str(refusal)))
        raise


def _with_progress(label: str, items: Sequence[T], speaks: bool) -> Iterator[T]:
    due = time.monotonic() + (0 if len(items) > _MANY_JOBS else _PROGRESS_S)
    with Terminal() as terminal:
        for done, item in enumerate(items, 1):
            if speaks and time.monotonic() >= due:
                due = time.monotonic() + _PROGRESS_S
                event = {"label": label, "done": done, "total": len(items), "detail": "", "plain": True}
                terminal.show({"kind": "progress", **event})
            yield item


def _command_of_job(overrides: Sequence[str]) -> Command:
    """The command that runs, or resumes, one job of a multirun alone."""
    command = Command(invocation.current().single_run().flags, tuple(overrides))
    return command.without("hydra", "hydra/sweeper", "search")


def _fixed_keys(command: Command) -> set[str]:
    """From the command, since a sweeper may hand over its jobs one at a time, and may add keys of its own."""
    parsed = zip(
        command.overrides, OverridesParser.create().parse_overrides(list(command.overrides)), strict=True
    )
    return {key_of(text) for text, override in parsed if not override.is_sweep_override()}


def _run(execution: Execution, settings: Settings) -> float | None:
    if not execution.launcher.queues:
        execution.begin()
    return finish_run(execution, settings)


def _finish(overrides: Sequence[str], work: Callable[[], float | None]) -> JobReturn:
    result = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
    try:
        result.return_value = work()
    except Exception as error:
        result.status, result.return_value = JobStatus.FAILED, error
    return result


def _finish_in_hydra(
    context: HydraContext, config: DictConfig, work: Callable[[], float | None]
) -> JobReturn:
    """Only Hydra's callbacks need the job's whole config."""
    return run_job(lambda _: work(), config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
