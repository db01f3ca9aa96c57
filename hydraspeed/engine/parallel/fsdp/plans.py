"""Foresees a pass's collectives from earlier passes. A wrong plan costs traffic, and never changes a result."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hydraspeed.engine.parallel.fsdp.lockstep import Collective, Lockstep

_MOST_SITUATIONS = 64


@dataclass
class _PlanHistory:
    plan: list[Collective] = field(default_factory=list)
    # How often in a row the pass has gone so, and how often it must have. Each wrong plan raises that fourfold.
    times: int = 0
    needed: int = 1


class Plans:
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self._experiences: dict[Hashable, _PlanHistory] = {}
        self._previous: Hashable = None

    @contextmanager
    def following(self, kind: str, variant: Hashable) -> Iterator[None]:
        """What a pass has to gather depends on what the one before it has left gathered."""
        if len(self._experiences) > _MOST_SITUATIONS:
            self._experiences.clear()
        known = self._experiences.setdefault((kind, variant, self._previous), _PlanHistory())
        trusted, self._previous = known.times >= known.needed, (kind, variant)
        record = self._lockstep.begin_pass(f"the start of a {kind} pass", known.plan if trusted else ())
        yield
        if [each.where for each in record] == [each.where for each in known.plan]:
            known.times += 1
        else:
            known.plan, known.times, known.needed = list(record), 1, known.needed * (4 if trusted else 1)

    def note_update(self) -> None:
        self._previous = None
