"""What a validation adds up: over micro-batches, then over ranks, then over sets."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hydraspeed.comm.world import World
from hydraspeed.errors import ConfigError
from hydraspeed.train.sums import Counts, NamedSums


class TensorSums(dict[str, Tensor]):
    """In int64 or float64, so that the order of the terms hardly matters."""

    def add(self, terms: Mapping[str, Tensor]) -> None:
        for name, term in terms.items():
            wide = term.detach().to(torch.float64 if term.is_floating_point() else torch.int64, copy=True)
            if name in self and self[name].shape != term.shape:
                raise ConfigError(
                    f"task: '{name}' from metrics() has the shape {tuple(self[name].shape)} for one batch and "
                    f"{tuple(term.shape)} for another, so they cannot be summed. Give it a fixed shape."
                )
            self[name] = self[name].to(wide.device) + wide if name in self else wide

    def over_ranks(self, world: World) -> "TensorSums":
        """On the CPU. A rank need not have met every name."""
        total = TensorSums()
        own = {name: (each.shape, each.dtype) for name, each in self.items()}
        for forms in world.all_gather_object(own):
            total.add(
                {
                    name: torch.zeros(shape, dtype=dtype, device="cpu")
                    for name, (shape, dtype) in forms.items()
                }
            )
        for name, values in total.items():
            if name in self:
                values += self[name].cpu()
            world.sum_tensor(values)
        return total

    def numbers(self) -> dict[str, float]:
        return {name: total.item() for name, total in sorted(self.items())}


@dataclass
class Totals:
    samples: int = 0
    losses: TensorSums = field(default_factory=TensorSums)
    metrics: TensorSums = field(default_factory=TensorSums)
    counts: Counter[str] = field(default_factory=Counter)
    # For compute_metrics(): a list for each round of passes.
    predicted: list[list[Any]] = field(default_factory=list)

    @property
    def divisors(self) -> Counts:
        return Counts(self.counts, self.samples)

    @property
    def predictions(self) -> list[Any]:
        return list(chain.from_iterable(self.predicted))

    def over_ranks(self, world: World) -> "Totals":
        counts, [samples] = NamedSums(world).all_reduce(self.counts, self.samples)
        losses, metrics = self.losses.over_ranks(world), self.metrics.over_ranks(world)
        # Within a round, rank after rank is the data set's order.
        rounds = zip(*world.all_gather_object(self.predicted), strict=True)
        return Totals(int(samples), losses, metrics, Counter(counts), list(chain.from_iterable(rounds)))


def of_all_sets(sets: list[Totals]) -> tuple[Totals, bool]:
    """Also whether the metrics could be added, which two confusion matrices of other sizes cannot."""
    shapes = {(name, total.shape) for each in sets for name, total in each.metrics.items()}
    whole, fit = Totals(sum(each.samples for each in sets)), len(shapes) == len(dict(shapes))
    for each in sets:
        whole.losses.add(each.losses)
        whole.metrics.add(each.metrics if fit else {})
        whole.counts.update(each.counts)
        whole.predicted += each.predicted
    return whole, fit
