"""What the built-in tasks share: the text that they read, and checks on their arguments."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydraspeed.errors import ConfigError
from hydraspeed.files import require_file, text_chunks


class TextSource:
    """The file at `task.path`, or else the documentation that Python itself ships."""

    def __init__(self, path: str | None) -> None:
        self.path = None if path is None else Path(str(path)).expanduser()
        if self.path is not None:
            require_file(self.path, "task.path")

    def chunks(self) -> Iterator[str]:
        if self.path is not None:
            yield from text_chunks(self.path, "task.path")
            return
        from pydoc_data.topics import topics

        yield "\n".join(topics[name] for name in sorted(topics))

    def __str__(self) -> str:
        return str(self.path or "Python's own documentation")


def require_split(split: str) -> None:
    if split not in ("train", "val"):
        raise ConfigError(f"This task has no split '{split}', only train and val.")


def part(items: Any, split: str, val_fraction: float) -> Any:
    """The end of a corpus is for validation."""
    require_split(split)
    boundary = int(len(items) * (1 - val_fraction))
    return items[:boundary] if split == "train" else items[boundary:]


def require_positive(**arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) is not int or value < 1:
            raise ConfigError(f"task.{name}: must be a whole number above 0, not {value!r}.")


def require_number(may_be_zero: bool = False, **arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or may_be_zero):
            raise ConfigError(
                f"task.{name}: must be a number {'of at least' if may_be_zero else 'above'} 0, not {value!r}."
            )


def require_fraction(**arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) not in (int, float) or not 0 <= value < 1:
            raise ConfigError(f"task.{name}: must be at least 0 and below 1, not {value!r}.")
