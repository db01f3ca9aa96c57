"""From Hydra's config to typed settings, and from Hydra's errors to short messages."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
import omegaconf
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from hydraspeed.cli import invocation, yaml_source
from hydraspeed.cli.arguments import CONF, GROUPS, config_folders, search_path
from hydraspeed.cli.origins import from_the_environment
from hydraspeed.cli.stored_run import fill_in_stored_config, left_out
from hydraspeed.config import secrets
from hydraspeed.config.base import validate
from hydraspeed.config.command import Command, key_of
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError, nearest, suggest
from hydraspeed.launch.launcher import under_torchrun
from hydraspeed.private import hydra as private
from hydraspeed.stored import flatten
from hydraspeed.train.defaults import with_stored_settings

# Hydra 1.3 warns without this argument, and later ones warn about it.
VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if hydra.__version__.startswith("1.3.") else {}
COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


@cache
def _on_all_ranks(new_folder: str) -> str:
    if under_torchrun():
        from hydraspeed.comm.process_groups import init_world

        return init_world().broadcast_object(new_folder)
    return new_folder


def output_folder(configured: object) -> str:
    return str(
        Path(str(_on_all_ranks(invocation.get().new_folder) if configured in (None, "") else configured))
        .expanduser()
        .absolute()
    )


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="hydraspeed-")


def _sweep_folder(configured: object, sweeper: str) -> str:
    # Hydra's own sweeper saves the whole config there, secrets and all, before anything has been checked.
    return _scratch().name if sweeper.endswith(".BasicSweeper") else output_folder(configured)


def _required() -> None:
    """For a recipe, whose `???` would leave the task's default in place."""
    raise InterpolationResolutionError("a value is required. Add $FULL_KEY=... to the command.")


# OmegaConf 2.4 has renamed it, and warns about the old name.
_register: Any = (
    OmegaConf.register_new_resolver
    if omegaconf.__version__.startswith("2.3.")
    else OmegaConf.register_resolver
)
_register("hydraspeed.sweep_folder", _sweep_folder, replace=True)
_register("hydraspeed.required", _required, replace=True)
# Only a mark, which a value of the user's replaces, be it in a file or on the command line.
_register("hydraspeed.default", lambda value: value, replace=True)


def composed(command: Command) -> DictConfig:
    """The default config, with the overrides."""
    yaml_source.install()
    try:
        with hydra.initialize_config_dir(str(CONF), **VERSION_BASE):
            config = hydra.compose("config", [*command.overrides, *search_path(config_folders(command))])
        OmegaConf.to_container(config, resolve=True)  # For its errors.
    except Exception as error:
        if not is_composition_error(error):
            raise
        raise ConfigError(explain(error, command)) from None
    return config


def settings_from(config: DictConfig, job_number: int | None = None) -> Settings:
    values = {str(key): _plain(config, str(key)) for key in config if key != "hydra"}
    if "experiment" in values:
        raise ConfigError("experiment: its file must begin with the line `# @package _global_`.")
    folder = Path(output_folder(values.get("output_dir")))
    invocation.get().folder, given = str(folder), invocation.get().task
    if given is not None:
        values["task"] = given.node()
    folder = folder if job_number is None else folder / str(job_number)
    fill_in_stored_config(values, folder)
    settings = _with_one_length(validate(Settings, values | {"output_dir": str(folder)}))
    settings = with_stored_settings(settings.with_left_out(left_out(config, settings, invocation.current())))
    secrets.note(settings.model_dump(), from_the_environment(config))
    settings.for_engine()  # Refuses settings that do not go together.
    if (
        given is not None
        and given.pickled is None
        and not (settings.launch.kind == "debug" or under_torchrun())
    ):
        raise ConfigError(
            f"task: it cannot be pickled for the ranks ({given.failure}). Open files and the like in "
            "build_dataset(), or use launch=debug."
        )
    return settings.with_given_task(given)


def _with_one_length(settings: Settings) -> Settings:
    """A length on the command line beats another in a config file, as any override would."""
    given, trainer = invocation.current().keys, settings.trainer
    are_set = [name for name in ("epochs", "tokens") if getattr(trainer, name) is not None]
    chosen = [name for name in ("steps", *are_set) if f"trainer.{name}" in given] or are_set
    if len(chosen) > 1:
        raise ConfigError(
            f"trainer.{chosen[0]} and trainer.{chosen[1]} both set the run's length. Leave one of the two out."
        )
    unset = {name: None for name in are_set if name not in chosen}
    return settings.with_keys("trainer", **unset)


def _plain(config: DictConfig, key: str) -> Any:
    value = config[key]
    return (
        OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value)
        else value
    )


def is_composition_error(error: Exception) -> bool:
    """On some malformed configs Hydra fails with a bare ValueError or an assertion."""
    in_hydra = private.arose_while_composing(error) and not isinstance(error, ConfigError)
    return in_hydra or isinstance(error, COMPOSITION_ERRORS)


def explain(error: Exception, command: Command) -> str:
    text = str(error).strip()
    if not isinstance(error, COMPOSITION_ERRORS):
        return (
            f"Hydra cannot compose a config from {command.overrides_text:.400}: {text or 'it is malformed'}"
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if group:
            return f"{group}={option}: no such option. {suggest(option, error.options or [])}"
    if key := private.key_not_overridden(error):
        known = _known_keys(command)
        if key not in known:
            return f"{key}: no such key. {_hint(key, known)}"
    if private.is_sweep_without_multirun(error):
        return f"{text.splitlines()[0]}. Add --multirun to run each value, or quote it if the comma is part of it."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key or 'config'}: {text.splitlines()[0]}"
    cause = f"\n{str(error.__cause__).splitlines()[0]}" if str(error.__cause__ or "") else ""
    return private.without_search_path(error) + cause


def _hint(key: str, known: list[str]) -> str:
    group, _, name = key.rpartition(".")
    if group == "launch" and name in OmegaConf.load(CONF / "launch" / "slurm.yaml"):
        return "It belongs to launch=slurm."
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == group]
    same_name = [each for each in known if each.endswith(f".{name}")]
    sibling = nearest(name, siblings)
    match = (
        same_name[0]
        if same_name and not group
        else f"{group}.{sibling}".lstrip(".")
        if sibling
        else nearest(key, known)
    )
    hints = [f"Did you mean '{match}'?"] if match else []
    if group in ("task", "optim"):
        hints.append(f"To pass an argument that its file does not list, write +{key}=VALUE.")
    return " ".join(hints) or "`--cfg job` lists the keys."


def _known_keys(command: Command) -> list[str]:
    """Every key and group of keys, with the options that the user has chosen."""
    choices = [each.partition(",")[0] for each in command.overrides if key_of(each) in GROUPS]
    chosen = [*choices, *search_path(config_folders(command))]
    keys = set(GROUPS)
    for overrides in (chosen, []):
        with suppress(*COMPOSITION_ERRORS), hydra.initialize_config_dir(str(CONF), **VERSION_BASE):
            for key, _ in flatten(OmegaConf.to_container(hydra.compose("config", overrides))):
                keys.update(key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1))
            break
    return sorted(keys)
