"""`train`: one training run, from its config."""

from contextlib import suppress
from typing import NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from hydraspeed.autotune.jobs import AutoBatchJob
from hydraspeed.cli import invocation
from hydraspeed.cli.arguments import OWN_LAUNCHER
from hydraspeed.cli.compose import COMPOSITION_ERRORS, settings_from
from hydraspeed.cli.execute import Execution, launcher_for
from hydraspeed.config.command import Command, key_of
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError, plain_interrupts
from hydraspeed.launch.outcome import JobFailed
from hydraspeed.migrations import read_stored
from hydraspeed.search.halving import Rung
from hydraspeed.stored import SUMMARY
from hydraspeed.train.job import TrainingJob
from hydraspeed.train.monitor import key_that_needs_validation
from hydraspeed.train.revision import pinned
from hydraspeed.train.summary import objective


class Escape(BaseException):
    """Carries an error out of the task function."""


@plain_interrupts()
def train(config: DictConfig) -> float | None:
    """Hydra's task function. Returns the monitored metric. A multirun's jobs go through multirun.py."""
    try:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise ConfigError(f"hydra/launcher: {OWN_LAUNCHER}")
        execution = plan_run(settings := settings_from(config), invocation.current())
        execution.begin()
        return finish_run(execution, settings)
    except (ConfigError, JobFailed, *COMPOSITION_ERRORS) as error:
        # Past Hydra, which would add a line of its own to any Exception.
        raise Escape(error) from None


def plan_run(
    settings: Settings,
    command: Command,
    checked: set[str] | None = None,
    labels: dict[str, str] | None = None,
    rung: Rung | None = None,
) -> Execution:
    """Check everything that can be checked without starting a rank."""
    if settings.autotune.search is not None:
        raise ConfigError(
            "autotune.search needs the sweeper, which an option of the group selects: autotune=grid."
        )
    if rung is None:
        require_no_search(settings)
    tuned = settings.batch.mbs == "auto"
    for key in map(key_of, command.overrides):
        if key.startswith("autotune.") and not (
            tuned and key not in ("autotune.then_train", "autotune.sweep")
        ):
            needs = "a sweep, such as autotune=grid" + ("" if tuned else ", or batch.mbs=auto")
            raise ConfigError(f"{key} has no effect here. It needs {needs}.")
    if settings.trainer.eval_samples == 0 and (asking := key_that_needs_validation(settings, command.keys)):
        raise ConfigError(f"{asking} needs validation, which trainer.eval_samples=0 turns off.")
    launcher = launcher_for(settings)
    settings.batch.plan(launcher.ranks)
    settings.for_engine().ranks_in_a_shard_group(launcher.ranks, launcher.ranks_per_node)
    check_classes(settings, set() if checked is None else checked)
    settings = pinned(settings, launcher.once, invocation.get().commits)
    job = TrainingJob(settings, launcher.ranks, command, labels=labels, rung=rung)
    return Execution(AutoBatchJob(job) if tuned else job, launcher)


def require_no_search(settings: Settings) -> None:
    if settings.search.method is not None:
        raise ConfigError(
            "search.method needs the sweeper that search=halving selects, so it does not go with autotune or "
            "another hydra/sweeper. To tune each trial's micro-batch size, use batch.mbs=auto."
        )
    if key := next((key for key in invocation.current().keys if key.startswith("search.")), None):
        raise ConfigError(f"{key} has no effect here. It needs search=halving.")


def finish_run(execution: Execution, settings: Settings) -> float | None:
    execution.finish()
    return objective(read_stored(execution.job.folder / SUMMARY), settings.trainer)


class _ArgumentsAccepted(Exception):
    """torch's optimizers look at their parameters last."""


class _NoParameters(list[object]):
    def __iter__(self) -> NoReturn:
        raise _ArgumentsAccepted


def check_classes(settings: Settings, checked: set[str]) -> None:
    """The task and the optimizer check their own arguments. No model or data set is built.

    `checked` remembers those that an earlier job of the command had too.
    """
    from hydraspeed.config.target import build
    from hydraspeed.tasks.protocol import Task

    task, optim = f"task {settings.task}", f"optim {settings.optim}"
    if task not in checked:
        Task(settings.task, settings.given_task)
    if optim not in checked:
        with suppress(_ArgumentsAccepted):
            build("optim", settings.optim, _NoParameters())
    checked |= {task, optim}
