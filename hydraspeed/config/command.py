"""A `train` command as data, so that the commands we print are the user's own with small changes."""

import re
import shlex
from dataclasses import dataclass, replace
from typing import Self

from hydraspeed.config.secrets import hide_in_override


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_value(value: object) -> str:
    """The value as Hydra's override grammar reads it back, with no interpolation."""
    text = str(value)
    if not isinstance(value, str) or re.fullmatch(r"[A-Za-z0-9_.+-]*/[A-Za-z0-9_./+-]*", text):
        return text
    text = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return '"' + re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + (match[2] and r"\""), text) + '"'


@dataclass(frozen=True)
class Command:
    flags: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    # Whether it is a call of `fit` with a task object, which no command line can repeat.
    has_task_object: bool = False

    @property
    def keys(self) -> set[str]:
        return set(map(key_of, self.overrides))

    def without(self, *keys: str) -> Self:
        """Less the overrides of these keys, and of the keys under them."""
        dropped = tuple(f"{key}." for key in keys)
        kept = tuple(each for each in self.overrides if not f"{key_of(each)}.".startswith(dropped))
        return replace(self, overrides=kept)

    def plus(self, *overrides: str) -> Self:
        keys = set(map(key_of, overrides))
        return replace(
            self, overrides=(*(each for each in self.overrides if key_of(each) not in keys), *overrides)
        )

    def into(self, folder: object) -> Self:
        return self.plus(f"output_dir={quote_value(str(folder))}")

    def single_run(self) -> Self:
        return replace(self, flags=tuple(flag for flag in self.flags if flag != "--multirun"))

    @property
    def overrides_text(self) -> str:
        return shlex.join(self._printed)

    def for_others(self) -> Self:
        """To be stored or sent."""
        return replace(self, overrides=tuple(map(hide_in_override, self.overrides)))

    @property
    def _printed(self) -> list[str]:
        return [hide_in_override(each, for_others=False) for each in self.overrides]

    def __str__(self) -> str:
        if self.has_task_object:
            return f"hydraspeed.fit({[*self.flags, *self._printed]}, task=task)"
        return f"{shlex.join(['python', '-m', 'hydraspeed', 'train', *self.flags])} {self.overrides_text}".rstrip()
