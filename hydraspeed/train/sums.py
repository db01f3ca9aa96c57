"""Named sums over all ranks, and the counts that divide them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hydraspeed.comm.world import World
from hydraspeed.data.batches import MicroBatch
from hydraspeed.errors import ConfigError, suggest


class NamedSums:
    """Ranks need not know the same names. New ones cost one extra message, once."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._names: list[str] = []

    def all_reduce(self, values: Mapping[str, float], *extras: float) -> tuple[dict[str, float], list[float]]:
        """The sums by name, and the sums of `extras`, which travel in the same message."""
        has_new_names = not values.keys() <= set(self._names)
        own = [has_new_names, *extras, *(values.get(name, 0.0) for name in self._names)]
        ranks_with_new_names, *sums = self._world.sum(own)
        if ranks_with_new_names:
            self._names = sorted(set(self._names).union(*self._world.all_gather_object(list(values))))
            return self.all_reduce(values, *extras)
        return dict(zip(self._names, sums[len(extras) :], strict=True)), sums[: len(extras)]


def local_counts(micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for micro_batch in micro_batches:
        for name, count in micro_batch.counts.items():
            totals[name] += count
    return totals


@dataclass(frozen=True)
class Counts:
    """The items behind each sum, over all micro-batches and ranks."""

    by_name: Mapping[str, float]
    samples: float

    def share(self, name: str) -> float:
        """What turns a sum into a mean. A loss without items is 0."""
        count = self.by_name.get(name, self.samples)
        return 1 / count if count else 0.0

    def means(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: total * self.share(name) if self.share(name) else 0.0 for name, total in sums.items()}


def weighted_total(means: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(mean * weights.get(name, 1.0) for name, mean in means.items())


def require_known_names(
    counts: Counts, weights: Mapping[str, float], losses: Mapping[str, float], has_metrics: bool
) -> None:
    """A misspelt name would silently fall back to the default, and give another gradient."""
    for name in weights:
        if name not in losses and name not in counts.by_name:
            raise ConfigError(
                f"backward.loss_weights.{name}: the task has no such loss. {suggest(name, losses)}"
            )
    # Once every loss has its count, a further one can do no harm, and may be a validation metric's.
    if not (has_metrics and losses.keys() <= counts.by_name.keys()):
        hint = " If it is the count of a metric, give every loss a count too." if has_metrics else ""
        require_sums_for(counts, losses, "losses() does not", hint)


def require_sums_for(counts: Counts, sums: Collection[str], complaint: str, hint: str = "") -> None:
    for name, count in counts.by_name.items():
        if count and name not in sums:
            raise ConfigError(f"task: counts() names '{name}', but {complaint}. {suggest(name, sums)}{hint}")
