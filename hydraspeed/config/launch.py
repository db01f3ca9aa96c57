"""The types of the keys in conf/launch/."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from hydraspeed.config.base import Amount, Count, Positive, Section


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must not contain line breaks or other control characters.")
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is not a name that an environment variable can have.")
    return name


def _option_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError("is not an sbatch option. Give its long name, without the leading dashes.")
    return name.replace("_", "-")


Line = Annotated[str, AfterValidator(_one_line)]
Text = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


class LaunchSettings(Section):
    kind: Literal["local", "slurm"]
    ranks_per_node: Positive | None
    timeout_s: Amount
    max_restarts: Count
    env: dict[Annotated[str, AfterValidator(_variable_name)], Text]


# sbatch options that the launcher sets, and the key that steers each where there is one.
_OUR_OPTIONS = {
    "nodes": "nodes",
    "time": "time_min",
    "signal": "signal_delay_s",
    "gpus-per-node": "gpus_per_node",
    "cpus-per-task": "cpus_per_rank",
    "ntasks": "ranks_per_node",
    "ntasks-per-node": "ranks_per_node",
    "wait": "wait",
} | dict.fromkeys(["array", "output", "error", "open-mode", "chdir", "wrap", "parsable", "no-requeue"], "")


class SlurmSettings(LaunchSettings):
    nodes: Positive
    gpus_per_node: Count | None
    cpus_per_rank: Positive | None
    mem_gb: Amount | None
    partition: Line | None
    account: Line | None
    qos: Line | None
    constraint: Line | None
    time_min: Positive
    signal_delay_s: Positive | None
    setup: list[str]
    sbatch: dict[Annotated[str, AfterValidator(_option_name)], Any]
    wait: bool

    @property
    def ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def gpus(self) -> int:
        return self.ranks if self.gpus_per_node is None else self.gpus_per_node

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if 0 < self.gpus < self.ranks:
            raise ValueError(
                f"launch.ranks_per_node={self.ranks} is above launch.gpus_per_node={self.gpus}, and ranks "
                "cannot share a GPU."
            )
        if (self.signal_delay_s or 0) >= 60 * self.time_min:
            raise ValueError(
                "launch.signal_delay_s must be shorter than launch.time_min, or nothing would run."
            )
        for option, value in self.sbatch.items():
            if not isinstance(value, str | int | float) or not str(value).isprintable():
                raise ValueError(f"launch.sbatch.{option} must be true, a number or one line of text.")
            if option in _OUR_OPTIONS:
                hint = f" Use launch.{_OUR_OPTIONS[option]}." if _OUR_OPTIONS[option] else ""
                raise ValueError(f"launch.sbatch.{option} is set by the launcher.{hint}")
        return self


def launch_of_kind(values: Any) -> Any:
    if isinstance(values, dict) and values.get("kind") == "slurm":
        return SlurmSettings.model_validate(values)
    return values
