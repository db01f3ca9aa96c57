"""What `sample_cost` says of one or several data sets, whose samples are numbered through."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import accumulate, chain
from typing import Any

from hydraspeed.comm.world import World
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.run import as_number

# Of a larger set, this many samples from all over it are looked at.
_SCANNED_FOR_MEAN, _SCANNED_FOR_HIGHEST = 1 << 20, 10_000_000


class Costs:
    """A built-in data set may spare a scan: with `total_cost()`, and with `is_uniform` if all samples cost alike."""

    def __init__(self, sets: Mapping[str, Any]) -> None:
        self._sets = dict(sets)
        self._listed = list(sets.values())
        self._firsts = list(accumulate(map(len, self._listed), initial=0))
        self.are_known = all(callable(getattr(each, "sample_cost", None)) for each in self._listed)
        self.vary = self.are_known and not (len(sets) == 1 and getattr(self._listed[0], "is_uniform", False))
        self._costliest: dict[int, list[int]] = {}

    def __call__(self, number: int) -> float:
        which = bisect_right(self._firsts, number) - 1
        return _cost(self._listed[which], number - self._firsts[which])

    def mean(self, world: World, shares: Mapping[str, int]) -> Fraction:
        """Of a sample that is drawn by these shares. Every rank calls this."""
        return sum(
            (share * _mean(self._sets[name], world) for name, share in shares.items()), Fraction()
        ) / sum(shares.values())

    def costliest(self, world: World, count: int, among: int | None = None) -> list[int]:
        """The numbers of that many of the first samples, the costliest first. Every rank calls this."""
        among = min(among or self._firsts[-1], self._firsts[-1])
        if self.vary and len(self._costliest.get(among, ())) < min(count, among):
            # More than was asked for, since a scan takes long and the tuner will come again.
            kept, own = max(count, 4096), _spread(among, _SCANNED_FOR_HIGHEST, world)
            found = world.raise_on_all(lambda: heapq.nlargest(kept, ((self(each), each) for each in own)))
            merged = heapq.nlargest(kept, chain.from_iterable(world.all_gather_object(found)))
            self._costliest[among] = [number for _, number in merged]
        return self._costliest.get(among, [])[:count]

    def highest(self, world: World, count: int) -> list[float]:
        return list(map(self, self.costliest(world, count)))


def _cost(dataset: Any, index: int) -> float:
    given = dataset.sample_cost(index)
    value = given if type(given) is int else as_number(given)
    if value is None or not 0 <= value < math.inf:
        raise ConfigError(f"task: sample_cost({index}) returned {given!r:.60}, not a number of at least 0.")
    return value


def _mean(dataset: Any, world: World) -> Fraction:
    """Exact, so that a run has the same length on any number of ranks."""
    if callable(getattr(dataset, "total_cost", None)):
        return Fraction(dataset.total_cost()) / len(dataset)
    own = (_cost(dataset, index) for index in _spread(len(dataset), _SCANNED_FOR_MEAN, world))
    total = world.raise_on_all(lambda: sum(each if type(each) is int else Fraction(each) for each in own))
    return Fraction(sum(world.all_gather_object(total))) / min(len(dataset), _SCANNED_FOR_MEAN)


def _spread(length: int, most: int, world: World) -> Iterator[int]:
    """This rank's share of all numbers below `length`, or of `most` of them, at no regular distance."""
    own = range(world.rank, min(length, most), world.size)
    return (
        iter(own)
        if length <= most
        else (each * length // most + each * 2654435761 % (length // most) for each in own)
    )
