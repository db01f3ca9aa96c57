"""`eval DIR`: a run's stored config, with the user's changes to how it is executed."""

import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from hydraspeed.cli import arguments, compose
from hydraspeed.cli.execute import Execution, launcher_for
from hydraspeed.cli.train import check_classes
from hydraspeed.config.base import validate
from hydraspeed.config.batch import BatchPlan, ceil_div, plan_batch
from hydraspeed.config.command import Command, key_of
from hydraspeed.config.given_task import MARK, GivenTask
from hydraspeed.config.identity import decides_only_how
from hydraspeed.config.schema import Settings
from hydraspeed.config.secrets import is_hidden, require_known, restore
from hydraspeed.errors import ConfigError
from hydraspeed.migrations import read_config, read_stored
from hydraspeed.stored import CONFIG, SUMMARY, flatten
from hydraspeed.train.eval_job import EvalJob
from hydraspeed.train.folder import read_record
from hydraspeed.train.revision import pinned
from hydraspeed.train.saved import checkpoints_in, run_in

_VAL_PATH = "task.val_path"
# These are about a training's course, which has ended.
_WITHOUT_EFFECT = ("trainer", "checkpoint", "autotune", "search", "output_dir")
# Libraries' variables that no score depends on, so that they are not worth asking for.
_ONLY_HOW = ("NCCL_", "GLOO_", "WANDB_", "OMP_", "MKL_", "CUDA_", "PYTORCH_", "TORCH_NCCL_")


def eval(folder: Path, split: str, which: str | None, words: list[str]) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", split):
        raise ConfigError(
            f"--split: {split!r} cannot be part of a file's name. Use letters, digits, _, . and -."
        )
    if "=" in str(folder) and not folder.exists():
        raise ConfigError(f"eval takes the run's folder first, and then overrides such as {folder}.")
    command = _checked(arguments.parse(words))
    checkpoints, run = checkpoints_in(folder, which), run_in(folder).absolute()
    record = read_record(run)
    if record.get("kind") != "run":
        raise ConfigError(
            f"{folder} is not a run's output_dir. To score one checkpoint of a run, use --checkpoint."
        )
    settings = _settings(run, command)
    launcher = launcher_for(settings)
    settings.for_engine().ranks_in_a_shard_group(launcher.ranks, launcher.ranks_per_node)
    check_classes(settings, set())
    settings = pinned(settings, launcher.once, {})
    size = record["identity"]["batch.size"]
    plan = _plan(settings, command, size, launcher.ranks, read_stored(run / SUMMARY).get("mbs"))
    execution = Execution(
        EvalJob(settings, plan, split, [path.absolute() for path in checkpoints], _VAL_PATH in command.keys),
        launcher,
    )
    execution.begin()
    execution.finish()


def _checked(command: Command) -> Command:
    for key in sorted(command.keys - {_VAL_PATH, "trainer.eval_samples", "backward"}):
        if not decides_only_how(key):
            raise ConfigError(
                f"{key} would change what the run computes. eval takes only keys for how, and {_VAL_PATH}."
            )
        if key.partition(".")[0] in _WITHOUT_EFFECT or key == "zero.delta_gather":
            raise ConfigError(f"{key} has no effect on eval.")
    if flag := next(
        (each for each in command.flags if each.startswith("--") and each != "--config-dir"), None
    ):
        raise ConfigError(f"{flag}: eval does not take this flag.")
    return command


def _settings(run: Path, command: Command) -> Settings:
    fresh = dict[str, Any](OmegaConf.to_container(compose.composed(command.without(_VAL_PATH)), resolve=True))  # type: ignore[arg-type]
    if fresh["backward"]["combine"] != "sum":
        raise ConfigError("backward.combine has no effect on eval.")
    values = restore(read_config(run), run)
    if lacking := [
        key for key in fresh if isinstance(fresh[key], dict) and not isinstance(values.get(key), dict)
    ]:
        raise ConfigError(f"{run / CONFIG} cannot be read: it is missing, or lacks '{lacking[0]}'.")
    # Where the run was trained says nothing about where it is scored, but its task may need its variables.
    variables = {
        name: value
        for name, value in values["launch"].get("env", {}).items()
        if not (is_hidden(value) and name.startswith(_ONLY_HOW))
    }
    values["launch"] = fresh["launch"] | {"env": variables | fresh["launch"]["env"]}
    require_known({"launch": values["launch"]})
    values["trainer"]["eval_samples"] = values["zero"]["shard_size"] = None
    values["zero"]["delta_gather"], values["backward"]["recompute_fraction"] = False, 1.0
    for key, value in flatten(fresh | {"launch": {}}):
        if decides_only_how(key) and any(f"{key}.".startswith(f"{given}.") for given in command.keys):
            group, _, name = key.rpartition(".")
            (values[group] if group else values)[name] = value
    for override in filter(lambda each: key_of(each) == _VAL_PATH, command.overrides):
        values["task"]["val_path"] = OverridesParser.create().parse_override(override).value()
    given = GivenTask.stored_in(run) if MARK in values["task"] else None
    if given is not None and _VAL_PATH in command.keys:
        raise ConfigError(f"{_VAL_PATH} has no effect on a task that was given to fit() as an object.")
    if command.keys & {"batch.mbs", "batch.gas"}:
        values["batch"] |= {name: fresh["batch"][name] for name in ("mbs", "gas")}
    settings = validate(Settings, values | {"output_dir": str(run)}).with_given_task(given)
    settings.for_engine()  # Refuses settings that do not go together.
    if settings.trainer.eval_samples == 0:
        raise ConfigError("trainer.eval_samples=0 leaves eval nothing to score.")
    return settings


def _plan(settings: Settings, command: Command, size: int, ranks: int, trained_mbs: int | None) -> BatchPlan:
    """The run's own batch size, by which validation couples samples, and by default its mbs, which has fitted."""
    share, batch = ceil_div(size, ranks), settings.batch
    if batch.mbs == "auto" and "batch.mbs" in command.keys:
        raise ConfigError("batch.mbs=auto tunes training, not eval. Leave it out, or give a number.")
    if batch.group_size:
        given = [getattr(batch, name) if f"batch.{name}" in command.keys else None for name in ("mbs", "gas")]
        return plan_batch(max(size, ranks), given[0], given[1], ranks, batch.group_size)
    default = ceil_div(share, batch.gas or 1)
    mbs = (
        batch.mbs
        if isinstance(batch.mbs, int)
        else default
        if "batch.gas" in command.keys
        else trained_mbs or default
    )
    return BatchPlan(size, mbs, ceil_div(share, mbs), ranks)
