"""Which of a config's values come from the environment, through however many interpolations."""

import os
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydraspeed.stored import flatten

_READ = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w*)")
_FAILS = "${hydraspeed.unreadable:"


def from_the_environment(config: DictConfig) -> dict[str, str]:
    """By key, with their interpolations: those that fail once the variables and `launch.env` cannot be read."""
    values: Any = OmegaConf.to_container(config)
    texts = {
        key: value for key, value in flatten(values) if "${" in str(value) and not key.startswith("hydra.")
    }
    if not re.search("env|launch", str(list(texts.values()))):
        return {}
    values = _without_variables(values)
    if isinstance(launch := values.get("launch"), dict) and isinstance(launch.get("env"), dict):
        launch["env"] = dict.fromkeys(launch["env"], _FAILS + "}")
    blind = OmegaConf.create(values)
    return {key: text if isinstance(text, str) else "" for key, text in texts.items() if _fails(blind, key)}


def _without_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_variables(item) for item in value]
    if not isinstance(value, str):
        return value
    # One that is not set gives its default, which is the config's own text.
    return _READ.sub(
        lambda read: read[0] if read[1] and read[1] not in os.environ else _FAILS + read[1], value
    )


def _fails(node: Any, key: str) -> bool:
    """The key's own parts may have dots in them, and may be numbers."""
    try:
        if not key:
            OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else None
            return False
        parts = (name for name in node if f"{key}.".startswith(f"{name}."))
        return any(_fails(node[name], key[len(f"{name}.") :]) for name in parts)
    except OmegaConfBaseException:
        return True
