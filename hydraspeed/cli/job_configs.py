"""The settings of a multirun's jobs, without asking Hydra to compose each: that takes a fifth of a second."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from hydraspeed.cli.compose import settings_from
from hydraspeed.config.command import key_of
from hydraspeed.config.schema import Settings


class JobConfigs:
    """Jobs that differ only in plain values share one composed config, into which each job's are written."""

    def __init__(self, context: HydraContext, config: DictConfig) -> None:
        self._loader = context.config_loader
        self._config = config
        self._parser = OverridesParser.create(self._loader)
        self._parsed: dict[str, Override] = {}
        self._is_group: dict[str, bool] = {}
        # By the overrides less their plain values: a config, and the overrides that it now holds.
        self._shared: dict[tuple[str, ...], tuple[DictConfig, Sequence[str]]] = {}

    def compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        config = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        HydraConfig.instance().set_config(config)
        return config

    def settings(self, overrides: Sequence[str], number: int) -> Settings:
        keys = [key_of(text) + "." for text in overrides if not self._selects_an_option(text)]
        shape = tuple(text.partition("=")[0] if self._is_plain(text, keys) else text for text in overrides)
        if shape in self._shared:
            config, held = self._shared[shape]
            for text in set(overrides) - set(held):
                OmegaConf.update(config, key_of(text), self._parsed[text].value())
        else:
            config = self.compose(overrides, number)
            if _refers_to_hydra(config):
                return settings_from(config, number)
        self._shared[shape] = config, overrides
        return settings_from(config, number)

    def _selects_an_option(self, text: str) -> bool:
        if text not in self._parsed:
            self._parsed[text] = self._parser.parse_override(text)
        key = key_of(text)
        if key not in self._is_group:
            self._is_group[key] = "@" in key or bool(self._loader.get_group_options(key))
        return self._is_group[key] and not isinstance(self._parsed[text].value(), dict)

    def _is_plain(self, text: str, keys: Sequence[str]) -> bool:
        """Whether the override just replaces one value, whatever was there and whatever the others do."""
        override, key = self._parsed[text], key_of(text) + "."
        merges = isinstance(override.value(), dict) or (
            override.is_add() and isinstance(override.value(), list)
        )
        overlapping = sum(key.startswith(other) or other.startswith(key) for other in keys)
        special = self._selects_an_option(text) or override.is_delete() or re.search(r"\bhydra[.:/]", text)
        return not merges and not special and overlapping == 1


def _refers_to_hydra(config: DictConfig) -> bool:
    """As ${hydra:job.num} does, which is another for each job."""
    values: Any = OmegaConf.to_container(config)
    return bool(re.search(r"\$\{\s*\.*hydra\b", repr(values | {"hydra": None})))
