"""Each loss's own gradient, at the cost of one buffer and one exchange for each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from hydraspeed.engine.engine import Engine
from hydraspeed.engine.parallel.replicas import average_replicas
from hydraspeed.engine.parameters import Entry, GradientHolder

Gradient = dict[GradientHolder, Tensor]


class PerLossGradients:
    """Call `keep` after each pass, then `reduce`, then `combine`. No pass may be the step's last."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept: dict[str, Gradient] = defaultdict(dict)
        self._used: set[Entry] = set()

    def keep(self, name: str) -> None:
        """Where every pass is reduced, all ranks call this together."""
        if self._engine.sender.reduces_every_pass:
            self._reduce_into(self._kept[name])
        else:
            _move([entry.parameter for entry in self._engine.table], self._kept[name])

    def reduce(self, names: Sequence[str]) -> list[list[float]]:
        """The inner products of the whole batch's gradients. Every rank calls this with the same names."""
        engine = self._engine
        if not engine.sender.reduces_every_pass:
            for name in names:
                local = self._kept.pop(name, {})
                while local:
                    parameter, gradient = local.popitem()
                    parameter.grad = gradient
                self._reduce_into(self._kept[name])
        kept = (self._kept[name] for name in names)
        shards = engine.table.shards()
        average_replicas([own[shard] for own in kept for shard in shards if shard in own], engine.exchange)
        pairs = list(combinations_with_replacement(range(len(names)), 2))
        whole, sharded = (
            [_inner(self._kept[names[i]], self._kept[names[j]], holders) for i, j in pairs]
            for holders in (engine.table.replicated(), engine.table.shards())
        )
        products = [[0.0] * len(names) for _ in names]
        for (i, j), own, summed in zip(pairs, whole, engine.exchange.sum_over_shards(sharded), strict=True):
            products[i][j] = products[j][i] = own + summed
        return products

    def combine(self, names: Sequence[str], coefficients: Sequence[float]) -> None:
        """Make the weighted sum the step's reduced gradient."""
        total: Gradient = {}
        for name, coefficient in zip(names, coefficients, strict=True):
            for holder, gradient in self._kept.pop(name).items():
                _add(total, holder, gradient if coefficient == 1 else gradient.mul_(coefficient))
        for entry in self._engine.table:
            entry.used = entry in self._used
        for holder, gradient in total.items():
            holder.grad = gradient.coalesce() if gradient.is_sparse else gradient

    def _reduce_into(self, kept: Gradient) -> None:
        engine = self._engine
        engine.reduce(across_replicas=False)
        self._used.update(entry for entry in engine.table if entry.used)
        _move([*engine.table.replicated(), *engine.table.shards()], kept)
        engine.reset_gradients()


def _move(holders: Iterable[GradientHolder], kept: Gradient) -> None:
    for holder in holders:
        if holder.grad is not None:
            # A copy, as `.grad` may view a bucket that the next pass overwrites.
            _add(kept, holder, holder.grad if holder in kept else holder.grad.clone())
            holder.grad = None


def _add(total: Gradient, holder: GradientHolder, gradient: Tensor) -> None:
    if holder not in total:
        total[holder] = gradient
    elif total[holder].is_sparse:
        total[holder] = gradient + total[holder]
    else:
        total[holder] += gradient


def _inner(first: Gradient, second: Gradient, holders: Iterable[GradientHolder]) -> float:
    terms = []
    for holder in holders:
        if holder in first and holder in second:
            a, b = first[holder], second[holder]
            sparse = a.is_sparse or b.is_sparse
            terms.append(
                (a * b).coalesce().values().sum() if sparse else torch.dot(a.reshape(-1), b.reshape(-1))
            )
    return torch.stack(terms).double().sum().item() if terms else 0.0
