"""Hydra's internals, and the wording of errors to which it gives no type of their own."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.sweeper import Sweeper


def read_files_with(source: type[FileConfigSource]) -> None:
    Plugins.instance()  # Registers Hydra's own reader, which would refuse to come second.
    SourcesRegistry.instance().types["file"] = source


def header_of(text: str) -> dict[str, str | None]:
    """What a config file's first comments say, such as `# @package`."""
    return ConfigSource._get_header_dict(text)


@contextmanager
def sweeps_unchecked() -> Iterator[None]:
    """Otherwise a sweeper composes every job before it launches any."""
    check = Sweeper.validate_batch_is_legal
    Sweeper.validate_batch_is_legal = lambda self, batch: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Sweeper.validate_batch_is_legal = check  # type: ignore[method-assign]


def arose_while_composing(error: BaseException) -> bool:
    composing = ConfigLoaderImpl.load_configuration.__code__
    return any(frame.f_code is composing for frame, _ in traceback.walk_tb(error.__traceback__))


def key_not_overridden(error: BaseException) -> str | None:
    match = re.search(
        r"Could not (?:override|delete from config.) '([^']+)'|Error merging override (\S+?)=", str(error)
    )
    return match and (match[1] or match[2]).lstrip("+")


def is_sweep_without_multirun(error: BaseException) -> bool:
    return "Ambiguous value for argument" in str(error)


def without_search_path(error: BaseException) -> str:
    return str(error).strip().partition("\n\nConfig search path:")[0]
