"""How a rank, a node or a job has ended."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from signal import Signals
from typing import Literal

from hydraspeed.config.secrets import scrub

# `lost` is a rank whose peer went away, which is never the cause of anything.
Kind = Literal["done", "stopped", "refused", "error", "oom", "killed", "hung", "lost"]
_BLAME: dict[Kind, int] = {"hung": 1, "stopped": 2, "lost": 3, "done": 4}


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    message: str = ""
    rank: int | None = None
    signal: int = 0
    traceback: str = ""
    time: float = field(default_factory=time.time)
    # Among the nodes' reports of one hang, the lowest names the rank that is behind.
    precedence: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        if self.kind == "stopped":
            return f"Stopped by {self.message or Signals(self.signal).name}"
        if self.rank is None or self.kind in ("refused", "hung"):
            return self.message
        return f"Rank {self.rank} {'ran out of memory' if self.kind == 'oom' else 'failed'}: {self.message}"

    @property
    def exit_status(self) -> int:
        return {"done": 0, "refused": 2, "stopped": 128 + self.signal}.get(self.kind, 1)

    @property
    def is_transient(self) -> bool:
        """Whether the same work may well succeed on new ranks."""
        return self.kind in ("killed", "hung", "lost")

    @property
    def error(self) -> str | None:
        """For a summary, which others may read."""
        return scrub(str(self)) if self.status == "failed" else None

    @property
    def status(self) -> str:
        """The word for summary.json."""
        return self.kind if self.kind in ("done", "stopped") else "failed"


class JobFailed(Exception):
    """The user has been told why."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(str(outcome))
        self.outcome = outcome


def first_cause(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: (_BLAME.get(outcome.kind, 0), outcome.precedence, outcome.time))
