"""A task that `fit` was given as an object. Its class may exist only in a script or a notebook."""

import inspect
import json
import zlib
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import cloudpickle

from hydraspeed.errors import ConfigError
from hydraspeed.stored import TASK, TASK_HEADER

# In the config's node for the task.
MARK = "_given_"
# The attribute in which a task keeps the arguments that it was made with, and their key in the node.
ARGUMENTS = "_arguments_"
_MOST_ITEMS = 64


@dataclass
class GivenTask:
    # None if it cannot be pickled, which `failure` explains.
    pickled: bytes | None
    # Only in the caller's own process.
    original: Any = None
    failure: str = ""

    @classmethod
    def of(cls, task: Any) -> "GivenTask":
        try:
            return cls(cloudpickle.dumps(task), task)
        except Exception as error:
            return cls(None, task, f"{type(error).__name__}: {error}")

    @classmethod
    def stored_in(cls, run: Path) -> "GivenTask":
        try:
            return cls((run / TASK).read_bytes().removeprefix(TASK_HEADER))
        except OSError as error:
            raise ConfigError(
                f"task: it was given to fit(), and {run / TASK} cannot be read: {error.strerror}. "
                "One that cannot be pickled is not stored."
            ) from None

    def __reduce__(self) -> Any:
        return GivenTask, (self.pickled,)

    def load(self) -> Any:
        if self.original is not None:
            return self.original
        try:
            return cloudpickle.loads(self.pickled)
        except Exception as error:
            raise ConfigError(
                f"task: the object that was given to fit() cannot be loaded here: {type(error).__name__}: {error}. "
                "It needs the same Python, and the modules that it uses."
            ) from None

    def node(self) -> dict[str, Any]:
        """Its class, and the arguments that it keeps as plain values. They tell one experiment from another."""
        kind = type(self.original)
        arguments = {
            name: getattr(self.original, name, ...)
            for name in inspect.signature(
                kind.__init__ if hasattr(self.original, ARGUMENTS) else kind
            ).parameters
        }
        plain = {name: _plain(value) for name, value in arguments.items() if not name.startswith("_")}
        plain = {name: value for name, value in plain.items() if value is not ...}
        if (given := getattr(self.original, ARGUMENTS, None)) is not None:
            # Only a checksum: one of them may be a secret, which nothing would find inside this text.
            plain[ARGUMENTS] = zlib.crc32(json.dumps(given, sort_keys=True, default=_name_of).encode())
        return {"_target_": f"{kind.__module__}.{kind.__qualname__}", MARK: True, **plain}


def _name_of(value: Any) -> str:
    """Of a path, or of a function or the like."""
    return str(value) if isinstance(value, PurePath) else getattr(value, "__name__", type(value).__name__)


def _plain(value: Any) -> Any:
    """As a config would hold it. An ellipsis for what is none, or is so long that it must be data."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath | Enum):
        return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if not isinstance(value, list | tuple | dict) or len(value) > _MOST_ITEMS:
        return ...
    items = [_plain(each) for each in (value.values() if isinstance(value, dict) else value)]
    if any(each is ... for each in items):
        return ...
    return dict(zip(map(str, value), items, strict=True)) if isinstance(value, dict) else items
