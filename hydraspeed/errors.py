"""The errors that users see without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ConfigError(ValueError):
    """A bad config or input. The message names the key or file, and the command exits with 2."""


class TrainingError(RuntimeError):
    """The work cannot go on, for a reason that the message gives in full."""


class CheckpointError(TrainingError):
    """A checkpoint could not be written, or is damaged."""


class DiskFullError(CheckpointError):
    """Or a quota has been reached."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Ctrl-C may land in a library that wraps it in an error of its own, as pydantic's serializers do."""
    try:
        yield
    except Exception as error:
        if isinstance(cause := root_cause(error), KeyboardInterrupt):
            raise cause from None
        raise


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Sentences that offer the nearest choice, and all of them if they are few."""
    names = sorted(choices)
    match = nearest(word, names)
    sentences = [f"Did you mean '{match}'?"] if match else []
    if 0 < len(names) <= 16:
        sentences.append(f"Choices: {', '.join(names)}.")
    return " ".join(sentences)
