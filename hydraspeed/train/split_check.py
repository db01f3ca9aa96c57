"""Finds what in a task would make the result depend on how a step is split. Every rank makes each call."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydraspeed.config.batch import BatchPlan
from hydraspeed.data.batches import Batches
from hydraspeed.engine.engine import Engine
from hydraspeed.tasks.modes import evaluating
from hydraspeed.train.additivity import PADDED_NORM, ROWS, Comparison
from hydraspeed.train.probes import ROUNDS, Probe, Prober, Work
from hydraspeed.train.split_rules import Finding, Kind
from hydraspeed.train.workload import Workload

_SAMPLES, _SAMPLES_OF_A_LARGE_MODEL = 4, 2


class SplitCheck:
    def __init__(
        self,
        workload: Workload,
        engine: Engine,
        plan: BatchPlan,
        beat: Callable[[], None],
        rolled_out: Batches | None = None,
    ) -> None:
        """A task with a rollout is checked on samples that have come of that."""
        self._rolled_out = rolled_out
        self._workload, self._engine, self._plan, self._beat = workload, engine, plan, beat
        self._task = workload.task
        self._samples = _SAMPLES_OF_A_LARGE_MODEL if workload.task.pretrained else _SAMPLES

    def of_training(self) -> Iterator[Finding]:
        if self._task.couples_samples and not self._task.represents:
            yield Finding(Kind.INTERACTION, "the task sets couples_samples, and has no represent()")
        yield from self._check(self._rolled_out or self._workload.training, "losses", self._losses)

    def of_validation(self, with_losses: bool) -> list[Finding]:
        """Training's own check covers the losses."""
        model, found = self._engine.model, list[Finding]()
        batches = self._rolled_out or next(iter(self._workload.scored.values()))
        with evaluating(model):
            if with_losses:
                found += self._check(batches, "losses", self._losses)
            if self._task.has("metrics"):
                found += self._check(batches, "metrics", partial(self._task.metrics, model))
        return found

    def _losses(self, batch: Any, samples: int) -> dict[str, Tensor]:
        task, model = self._task, self._engine.model
        if not task.represents:
            return task.losses(model, batch)
        rows = task.represent(model, batch, samples)
        size = sum(each.double().abs().sum() for each in ([rows] if isinstance(rows, Tensor) else rows))
        return task.losses(model, rows) | {ROWS: torch.as_tensor(size)}

    def _check(self, batches: Batches, method: str, work: Work) -> Iterator[Finding]:
        """One round clears most tasks. More follow while one has shown too little, or something in doubt."""
        prober = Prober(self._workload, self._engine, batches, work, self._beat)
        samples, doubts, first = self._samples, Counter[str](), None
        for turn, round in enumerate(ROUNDS):
            numbers = _choose(batches, min(samples, self._plan.largest_pass // 2 * 2 or 1), turn)
            if not turn:
                prober.warm_up(numbers)
            if (whole := prober(numbers, round)) is None and first is None:
                prober.as_in_training = True
                prober.as_in_training = (whole := prober(numbers, round)) is not None
            can_grow = samples < self._plan.largest_pass
            if whole is None:
                if not can_grow:
                    break
                samples *= 4
                continue
            comparison = Comparison(prober, numbers, round, whole, method, self._engine.device)
            samples *= 4 if comparison.is_empty else 1
            first = first or (numbers, whole)
            findings = dict(comparison.findings())
            if self._task.represents and method == "losses":
                findings = {name: each for name, each in findings.items() if _binds_rows(name, each)}
            doubts.update(findings.keys())
            sure = [
                each for name, each in findings.items() if doubts[name] > 1 or name not in comparison.doubtful
            ]
            yield from sure
            # A draw or the step may have turned something off.
            may_change = (whole.draws and not comparison.has_met_noise) or (
                not turn and (whole.has_tossed or self._task.uses_run)
            )
            if sure or not (
                doubts or may_change or (comparison.is_empty and (can_grow or method == "metrics"))
            ):
                break
        if first and first[1].changed and method == "losses":
            yield from self._changes_state(prober, *first)
        if name := self._workload.world.broadcast_object(prober.batch_norm):
            yield Finding(Kind.BATCH_NORM, name)

    def _changes_state(self, prober: Prober, numbers: list[int], whole: Probe) -> Iterator[Finding]:
        """A cache that is filled once does no harm, nor what all ranks change alike in their one pass."""
        plan, world = self._plan, self._workload.world
        if not (probes := prober.in_a_row(numbers, ROUNDS[0], 2)):
            return
        has_effect = _have_the_same_sums(whole, probes[0]) and not _have_the_same_sums(*probes)
        sizes = {f"the buffer {name}": each.numel() for name, each in self._engine.model.named_buffers()}
        # A counter that nothing reads is no part of the result. Other buffers are, as part of the model.
        changed = [name for name in probes[1].changed if has_effect or sizes.get(name, 0) > 1]
        if changed and plan.gas == 1 and not plan.group:
            length = (self._rolled_out or self._workload.training).length
            own = prober.in_a_row([(each + world.rank) % length for each in numbers], ROUNDS[0], 1, own=True)
            by_rank = world.all_gather_object(own[0].changed if own else {})
            changed = [name for name in changed if len({each.get(name) for each in by_rank}) > 1]
        if changed:
            yield Finding(Kind.STATE, f"each forward pass changes {changed[0]}")


def _have_the_same_sums(first: Probe, second: Probe) -> bool:
    pairs = ((each, second.sums.get(name, each)) for name, each in first.sums.items())
    return all(torch.allclose(*pair, rtol=max(1e-5, first.eps), atol=0, equal_nan=True) for pair in pairs)


def _binds_rows(name: str, finding: Finding) -> bool:
    """After `represent`, the losses may couple what they like."""
    return name in (ROWS, PADDED_NORM) or finding.kind is Kind.NOT_A_SUM


def _choose(batches: Batches, count: int, turn: int) -> list[int]:
    """Samples from all over the set; cheap ones, where their cost is known."""
    numbers = list(dict.fromkeys(np.random.RandomState(0).randint(batches.length, size=32 * count).tolist()))
    if batches.costs.vary:
        numbers.sort(key=batches.costs)
    # Not neighbours in cost, since only samples of unequal length show what padding does.
    stride = min(len(ROUNDS), max(1, len(numbers) // count))
    return [numbers[(turn + stride * index) % len(numbers)] for index in range(count)]
