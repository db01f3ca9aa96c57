"""How a built-in task speaks to the user. What a task prints goes only to its rank's log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Notices:
    # Takes a label, a percentage and a detail.
    progress: Callable[[str, int, str], None] = lambda label, percent, detail: None
    note: Callable[[str], None] = lambda text: None
    warn: Callable[[str], None] = lambda text: None
    # Tells the supervisor that the rank has not hung.
    beat: Callable[[], None] = lambda: None
    # Lines for the run's header, by their label.
    facts: dict[str, str] = field(default_factory=dict)
    # Of the data, for the summary and the report: how many conversations were cut, say.
    counts: dict[str, int] = field(default_factory=dict)

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Notices] = ContextVar("notices")


def notices() -> Notices:
    """Those of whoever is building the task's data sets or model."""
    return _current.get(Notices())
