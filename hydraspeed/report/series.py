"""One metric over the steps."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Series:
    steps: list[float] = field(default_factory=list)
    # None stands for a value that was not finite.
    values: list[float | None] = field(default_factory=list)

    @property
    def finite(self) -> list[float]:
        return [value for value in self.values if value is not None]

    @property
    def points(self) -> list[tuple[float, float]]:
        return [
            (step, value) for step, value in zip(self.steps, self.values, strict=True) if value is not None
        ]

    @property
    def last(self) -> float | None:
        return self.values[-1] if self.values else None

    @property
    def typical(self) -> float | None:
        """The median, which the slow first step does not move."""
        finite = self.finite
        return statistics.median(finite) if finite else None

    def thinned(self, bins: int) -> "Series":
        """Both ends, and each bin's lowest value, highest value and first gap: a mean would hide spikes."""
        count = len(self.values)
        if count <= 2 * bins:
            return self
        kept = {0, count - 1}
        for number in range(bins):
            start = number * count // bins
            values = self.values[start : (number + 1) * count // bins]
            finite = [value for value in values if value is not None]
            if finite:
                kept |= {start + values.index(min(finite)), start + values.index(max(finite))}
            if len(finite) < len(values):
                kept.add(start + values.index(None))
        order = sorted(kept)
        return Series([self.steps[index] for index in order], [self.values[index] for index in order])
