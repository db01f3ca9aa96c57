"""Brings the command line into the form that Hydra's parser takes."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from hydraspeed.config.base import type_name
from hydraspeed.config.command import Command, key_of, quote_value
from hydraspeed.errors import ConfigError, suggest

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = next(folder for folder in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if folder.is_dir())
MAX_COMBINATIONS = 1000
COMMANDS = ("train", "eval", "plan", "verify", "exec", "report", "export", "convert", "dashboard")
GROUPS = ("task", "optim", "schedule", "comm", "backward", "launch", "autotune", "search", "experiment")
OWN_LAUNCHER = (
    "hydraspeed starts its own ranks, and another launcher would hide their failures. "
    "For a cluster, use launch=slurm."
)

_SWEEPERS = ("autotune", "search")
_SHORT = {
    "-m": "--multirun",
    "-r": "--run",
    "-h": "--help",
    "-c": "--cfg",
    "-p": "--package",
    "-i": "--info",
    "-sc": "--shell-completion",
    "-cd": "--config-dir",
    "-cn": "--config-name",
    "-cp": "--config-path",
}
_WITH_VALUE = ("--cfg", "--package", "--config-dir", "--config-name", "--config-path")
FLAGS = (*_SHORT.values(), "--resolve", "--hydra-help", "--version")
_CHOICES = {
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
    "--cfg": ("job", "hydra", "all"),
}
# Hydra wants a plus before a key that its file does not list. These take any key, so they need none.
_OPEN_KEYS = ("backward.loss_weights.", "data.weights.", "launch.env.", "launch.sbatch.")
_OPTIMIZER_ARGUMENTS = {
    *("amsgrad", "betas", "capturable", "dampening", "decoupled_weight_decay", "eps", "foreach", "fused"),
    *("initial_accumulator_value", "lr_decay", "maximize", "momentum", "nesterov", "weight_decay"),
}


def parse(words: Sequence[str]) -> Command:
    """Flags and overrides, in any order, with `train` taken out."""
    flags: list[str] = []
    overrides: list[str] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word.startswith("-"):
            flags += _flag(word, rest)
        elif "=" in word or word.startswith("~"):
            overrides.append(word)
        elif word != "train":
            raise ConfigError(
                f"'{word}' is neither a command nor a KEY=VALUE override. {suggest(word, COMMANDS)}"
            )
    if "--shell-completion" in flags:
        return Command(tuple(flags), tuple(overrides))
    sweeping = "--multirun" in flags or any(
        each.lstrip("+").partition("=")[0] in _SWEEPERS for each in overrides
    )
    only_prints = "--cfg" in flags or any(flag.startswith("--info") for flag in flags)
    flags = [flag for flag in flags if flag != "--multirun"]
    # From Hydra 1.4 on, a group's option can no longer switch to a multirun by itself.
    if sweeping and not only_prints:
        flags.append("--multirun")
    command = Command(tuple(flags), tuple(_override(each, sweeping) for each in overrides))
    _check_sweeps(command.overrides)
    return command


def as_typed(override: str) -> str:
    """Less the pluses that `parse` adds by itself."""
    return override.lstrip("+") if _takes_no_plus(key_of(override)) else override


def for_hydra(command: Command) -> list[str]:
    """Hydra keeps only the last --config-dir, so the others go on its search path."""
    return [*command.flags, *command.overrides, *search_path(config_folders(command)[:-1])]


def config_folders(command: Command) -> list[Path]:
    return [Path(value).absolute() for flag, value in pairwise(command.flags) if flag == "--config-dir"]


def search_path(folders: list[Path]) -> list[str]:
    entries = ",".join(quote_value(f"file://{folder}") for folder in folders)
    return [f"hydra.searchpath=[{entries}]"] if folders else []


def _flag(word: str, rest: list[str]) -> list[str]:
    name, has_value, value = word.partition("=")
    name = _SHORT.get(name, name)
    if name not in FLAGS:
        hint = f"Keys take no dashes: {word.lstrip('-')}" if "." in name else suggest(name, FLAGS)
        raise ConfigError(f"{name}: no such flag. {hint}")
    if name == "--info":
        value = value or (rest.pop(0) if rest and rest[0] in _CHOICES[name] else "all")
    elif name not in _WITH_VALUE:
        if has_value:
            raise ConfigError(f"{name} takes no value.")
        return [name]
    elif not has_value and rest:
        value = rest.pop(0)
    if not value or value.startswith("-"):
        raise ConfigError(f"{name} needs a value.")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ConfigError(f"{name}: cannot be '{value:.200}'. {suggest(value, _CHOICES[name])}")
    return [f"{name}={value}"] if name == "--info" else [name, value]


def _override(text: str, sweeping: bool) -> str:
    left, has_value, value = text.partition("=")
    key = key_of(text)
    if not key:
        raise ConfigError(f"'{text:.200}' names no key. Write KEY=VALUE, with no spaces around the =.")
    if key in GROUPS:
        left = left.lstrip("+")
        if key == "comm":
            value = ",".join(map(type_name, value.split(",")))
    elif left == key and _takes_no_plus(key):
        left = "++" + left
    if has_value and key not in GROUPS and _is_plain_text(key, value, sweeping):
        value = quote_value(value)
    return left + has_value + value


def _takes_no_plus(key: str) -> bool:
    return "." in key and (
        f"{key}.".startswith(_OPEN_KEYS) or key.removeprefix("optim.") in _OPTIMIZER_ARGUMENTS
    )


def _is_plain_text(key: str, value: str, sweeping: bool) -> bool:
    """Whether the value is a path or name that Hydra's grammar would stumble over, or read as something else."""
    if value.startswith(("'", '"', "${")) or value in ("", "null"):
        return False
    is_path = key.endswith(("path", "_dir", "chat_template"))
    if key in ("task.path", "task.val_path") and re.fullmatch(r"\{\s*[\w.-]+\s*:.*\}", value):
        return False
    if key == "output_dir" or (is_path and not sweeping and "${" not in value):
        return "${" not in value
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return not value.startswith(("[", "{")) or os.path.exists(value)  # noqa: PTH110
    return parsed.is_sweep_override() and os.path.exists(value)  # noqa: PTH110


def _check_sweeps(overrides: Sequence[str]) -> None:
    """Before Hydra writes the combinations out, which for a slip of the finger could take for ever."""
    lengths = []
    for text in overrides:
        try:
            override = OverridesParser.create().parse_override(text)
        except (HydraException, RecursionError):
            raise ConfigError(
                f"{text:.200}: Hydra cannot read this override. Check its brackets and quotes."
            ) from None
        key = key_of(text)
        if key == "hydra/launcher" and override.value() != "hydraspeed":
            raise ConfigError(f"{text}: {OWN_LAUNCHER}")
        if key in (
            "hydra.run.dir",
            "hydra.sweep.dir",
            "hydra.sweep.subdir",
            "hydra.output_subdir",
            "hydra.job.chdir",
        ):
            raise ConfigError(f"{key} is not used. Results go to output_dir.")
        if override.is_sweep_override() and key in _SWEEPERS:
            raise ConfigError(f"{text}: choose one option of {key}.")
        # A glob is as long as its group at most, and only Hydra can look that up.
        if override.is_discrete_sweep() and not isinstance(override.value(), Glob):
            lengths.append(_sweep_length(text, override))
    if math.prod(lengths) > MAX_COMBINATIONS:
        raise ConfigError(
            f"The swept overrides have more than {MAX_COMBINATIONS} combinations, which is the limit."
        )


def _sweep_length(text: str, override: Override) -> int:
    """Counted only to just above the limit."""
    if isinstance(sweep := override.value(), RangeSweep):
        sweep.shuffle = False  # It would write all values out first.
    with suppress(ValueError, ArithmeticError, HydraException):
        if length := len(list(islice(override.sweep_iterator(), MAX_COMBINATIONS + 1))):
            return length
    raise ConfigError(f"{text:.200}: this sweep has no values. Check its start, stop and step.")
