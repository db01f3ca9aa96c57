"""Lets Hydra read YAML files as people save them. Its own reader misses a header that follows a BOM."""

import io
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from hydraspeed.errors import ConfigError
from hydraspeed.files import text_chunks
from hydraspeed.private.hydra import FileConfigSource, header_of, read_files_with

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 20, 20_000


class _TolerantSource(FileConfigSource):
    def is_config(self, config_path: str) -> bool:
        return os.path.isfile(self._file(config_path))  # noqa: PTH113

    def _file(self, config_path: str) -> Path:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        usual, short = (Path(self.path, stem + ending) for ending in (".yaml", ".yml"))
        if not os.path.isfile(short):  # noqa: PTH113
            return usual
        if usual.exists():
            raise ConfigError(f"{usual} and {short} are both there. Rename the one that you do not mean.")
        return short

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than 1 MB, which is the limit for a config.")
        text = "".join(text_chunks(path, "config"))
        # Hydra looks for `# @package` only above the first other line, and linters ask for a --- there.
        header = header_of(re.sub(r"^---", "", text, count=1, flags=re.MULTILINE))
        try:
            levels = 2 if header.get("package") == "_global_" else 1
            config = OmegaConf.create(_nested(_parse(text, path), levels, path))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ConfigError(f"{path}{line}: {error.problem}.") from None
        except ConfigError:
            raise
        except (OSError, ValueError):
            raise ConfigError(f"{path} must hold keys with values.") from None
        return ConfigResult(config=config, path=f"file://{self.path}", provider=self.provider, header=header)


@lru_cache(maxsize=256)
def _parse(text: str, path: Path) -> Any:
    """Hydra reads every file again for each config that it composes."""
    _check_size(text, path)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))


def _nested(values: Any, levels: int, path: Path) -> Any:
    """`batch.size: 64` means what it does on the command line. Further down, a dot may be part of a name."""
    if not (levels and isinstance(values, dict)):
        return values
    nested: dict[Any, Any] = {}
    for key, value in values.items():
        for name in reversed(key.split(".")) if isinstance(key, str) else [key]:
            value = {name: value}
        nested = _merged(nested, value, path, key)
    return {key: _nested(value, levels - 1, path) for key, value in nested.items()}


def _merged(first: Any, second: Any, path: Path, key: object) -> dict[Any, Any]:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise ConfigError(f"{path}: {key} is given twice, once with a dot and once indented. Keep one.")
    return first | {
        name: _merged(first[name], value, path, key) if name in first else value
        for name, value in second.items()
    }


def _check_size(text: str, path: Path) -> None:
    """An alias counts as all that it stands for, so a few lines can hold billions of values."""
    values, sizes = 0, dict[str | None, int]()
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            refers_to_itself = any(anchor == event.anchor for anchor, _ in open_nodes)
            values += MAX_VALUES if refers_to_itself else sizes.get(event.anchor, 0)
        values += 1
        if len(open_nodes) > MAX_DEPTH or values > MAX_VALUES:
            raise ConfigError(f"{path} is past the limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values.")


def install() -> None:
    read_files_with(_TolerantSource)
