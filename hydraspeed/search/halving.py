"""Successive halving (Jamieson and Talwalkar, 2016), as a pure function of the results so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple


class Standing(NamedTuple):
    """Of one setting."""

    # At each rung that it has reached: something to sort by, of which lower is better.
    scores: Sequence[Any]
    has_lost: bool


@dataclass(frozen=True)
class Halving:
    """Rungs count from 1, and the last is the run's end."""

    settings: int
    factor: int

    @property
    def rungs(self) -> int:
        return max(2, next(power for power in count() if self.factor**power > self.settings))

    def divisor(self, rung: int) -> int:
        """By which the run's length is divided to give the rung's.

        The steps grow more slowly than the settings shrink, since a high learning rate is behind for a long time.
        """
        return int(max(2, self.factor - 1) ** (self.rungs - rung))

    def step_of(self, rung: int, start: int, end: int) -> int:
        """For a run that begins after the step `start`."""
        return start + max(1, (end - start) // self.divisor(rung))

    def due(self, standings: Sequence[Standing]) -> tuple[int, list[int]] | None:
        """The next rung to train to, and the settings that are to. None once the search is over."""
        entrants = list(range(self.settings))
        for rung in range(1, self.rungs + 1):
            arrived = [each for each in entrants if len(standings[each].scores) >= rung]
            if waiting := [each for each in entrants if each not in arrived and not standings[each].has_lost]:
                return rung, sorted(waiting)
            ranked = sorted(arrived, key=lambda each: (standings[each].scores[rung - 1], each))
            # Where all that went on have lost since, the next best follows.
            first_alive = next(
                (place for place, each in enumerate(ranked, 1) if not standings[each].has_lost), 0
            )
            entrants = ranked[: max(self.settings // self.factor**rung, first_alive)]
        return None


class Rung(NamedTuple):
    """How far a trial is to train now."""

    halving: Halving
    number: int
