"""A stored run goes on as it began, where a key may be left out."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hydraspeed.config.command import Command
from hydraspeed.config.schema import Settings
from hydraspeed.config.secrets import restore
from hydraspeed.errors import ConfigError
from hydraspeed.migrations import read_config
from hydraspeed.stored import flatten
from hydraspeed.train.defaults import KEPT
from hydraspeed.train.folder import has_results
from hydraspeed.train.saved import run_in, saved_steps


def fill_in_stored_config(values: dict[str, Any], folder: Path) -> None:
    """Changes the config's values in place. Faults in either config are left to the checks that follow."""
    with suppress(OSError, LookupError, TypeError, AttributeError, ConfigError):
        stored = restore(read_config(folder), folder)
        task, then = values["task"], stored["task"]
        if has_results(folder) and "rules" in then and task["_target_"] == then["_target_"]:
            task.setdefault("rules", then["rules"])
        # With a checkpoint of its own it needs no init.path, and still records where it began.
        if values["init"]["path"] is None and stored["init"]["path"] and saved_steps(run_in(folder)):
            values["init"] = stored["init"]


def left_out(config: DictConfig, settings: Settings, command: Command) -> dict[str, Any]:
    nodes: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, ["optim", "schedule", "half_weights"]))
    written = dict(flatten(nodes))
    marked = [key for key, value in written.items() if str(value).startswith("${hydraspeed.default:")]
    values = dict(flatten(settings.model_dump()))
    kept = [key for key in KEPT if not {key, key.partition(".")[0]} & command.keys]
    return {key: values[key] for key in (*marked, *kept)}
