"""Finds what in a task would make the result depend on how a step is split. Every rank makes each call.

A sum over samples is additive: for two small batches A and B, f(AB) = f(A) + f(B). Those three calls clear an honest
task. Where that fails, f(BA), f(AA) and f(BB) tell a mean from samples that interact, and both from mere noise.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydraspeed.config.batch import BatchPlan
from hydraspeed.engine.engine import Engine
from hydraspeed.train.batches import Batches
from hydraspeed.train.evaluate import evaluating
from hydraspeed.train.probes import Probe, Prober, Work
from hydraspeed.train.split_rules import Finding, Kind
from hydraspeed.train.workload import Workload

_SAMPLES, _SAMPLES_OF_A_LARGE_MODEL, _ROUNDS = 4, 2, 4
# Relative. A GPU's convolutions and attention round with the batch's size, also in fp32.
_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-3}
# A defect below this many tolerances has to show on other samples too.
_GROSS = 10
_ROWS = "represent()"
_PADDED_NORM = "BatchNorm takes statistics of the padding too, which goes by a pass's longest sample"
_AS_A_SUM = (
    'Write it as a sum: reduction="sum" or .sum() for a mean, with the number of items from counts() if those are '
    "not samples, and `penalty * len(batch)` for a term that does not depend on the samples."
)
_METRICS_AS_SUMS = (
    "Return sums, such as (guess == label).sum(), which are divided for you. For an F1 or an AUC, return a "
    "confusion matrix or a histogram of the scores, and finish it in summarize_metrics()."
)


class SplitCheck:
    def __init__(self, workload: Workload, engine: Engine, plan: BatchPlan, beat: Callable[[], None]) -> None:
        self._workload, self._engine, self._plan, self._beat = workload, engine, plan, beat
        self._task = workload.task
        most = _SAMPLES_OF_A_LARGE_MODEL if workload.task.pretrained else _SAMPLES
        self._half = min(plan.largest_pass, most) // 2

    def of_training(self) -> Iterator[Finding]:
        if self._task.couples_samples and not self._task.represents:
            yield Finding(Kind.INTERACTION, "the task sets couples_samples, and has no represent()")
        yield from self._check(self._workload.training, "losses", self._losses)

    def of_validation(self, with_losses: bool) -> list[Finding]:
        """Training's own check covers the losses."""
        model, found = self._engine.model, list[Finding]()
        batches = next(iter(self._workload.scored.values()))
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
        return task.losses(model, rows) | {_ROWS: torch.as_tensor(size)}

    def _check(self, batches: Batches, method: str, work: Work) -> Iterator[Finding]:
        prober = Prober(self._workload, self._engine, batches, work, self._beat)
        size, doubts, state = max(1, 2 * self._half), Counter[str](), list[Finding]()
        for seed, numbers in enumerate(_choose(batches, size)):
            if not seed:
                prober.warm_up(numbers)
            whole = prober(numbers, seed)
            if whole is None and not seed:
                prober.as_in_training = True
                whole = prober(numbers, seed)
            if whole is None:
                break
            if whole.changed and not seed and method == "losses":
                state += self._changes_state(prober, numbers)
            comparison = _Comparison(prober, numbers, seed, whole, method, self._engine.device)
            findings = dict(comparison.findings() if self._half else comparison.findings_of_one_sample())
            if self._task.represents and method == "losses":
                findings = {name: each for name, each in findings.items() if _binds_rows(name, each)}
            doubts.update(findings.keys())
            sure = [each for name, each in findings.items() if doubts[name] > 1 or comparison.is_gross(name)]
            yield from sure
            if sure or not (doubts or comparison.is_inconclusive):
                break
        yield from state
        if name := self._workload.world.broadcast_object(prober.batch_norm):
            yield Finding(Kind.BATCH_NORM, name)

    def _changes_state(self, prober: Prober, numbers: list[int]) -> Iterator[Finding]:
        """A cache that is filled once does no harm, nor what all ranks change alike in their one pass."""
        plan, world = self._plan, self._workload.world
        if plan.gas > 1 or plan.group:
            probes = prober.in_a_row(numbers, 0, 2)
            changed = dict(probes[1].changed) if probes else {}
            if probes and all(
                torch.equal(each, probes[0].sums[name]) for name, each in probes[1].sums.items()
            ):
                # A counter that nothing reads.
                buffers = dict(self._engine.model.named_buffers(remove_duplicate=False))
                changed = {name: each for name, each in changed.items() if buffers[name].numel() > 1}
        else:
            length = self._workload.training.length
            own = prober.in_a_row([(number + world.rank) % length for number in numbers], 0, 1, own=True)
            first, *others = world.all_gather_object(own[0].changed if own else {})
            changed = {name: each for name, each in first.items() if any(o.get(name) != each for o in others)}
        if changed:
            yield Finding(Kind.STATE, f"each forward pass changes the buffer {next(iter(changed))}")


def _binds_rows(name: str, finding: Finding) -> bool:
    """After `represent`, the losses may couple what they like."""
    return name in (_ROWS, _PADDED_NORM) or finding.kind is Kind.NOT_A_SUM


def _choose(batches: Batches, size: int) -> list[list[int]]:
    """For each round, samples from all over the set; cheap ones, where their cost is known."""
    numbers = np.random.RandomState(0).randint(batches.length, size=32 * size).tolist()
    numbers = list(dict.fromkeys(numbers))
    if batches.costs.vary:
        numbers.sort(key=batches.costs)
    # Not neighbours in cost, since only samples of unequal length show what padding does.
    return [
        [numbers[(turn + _ROUNDS * index) % len(numbers)] for index in range(size)] for turn in range(_ROUNDS)
    ]


class _Comparison:
    """Of one batch AB with its halves."""

    def __init__(
        self, prober: Prober, numbers: list[int], seed: int, whole: Probe, method: str, device: torch.device
    ) -> None:
        self._prober, self._numbers, self._seed, self._whole, self._method = (
            prober,
            numbers,
            seed,
            whole,
            method,
        )
        halves = {"A": numbers[: len(numbers) // 2], "B": numbers[len(numbers) // 2 :]}
        self._probe = cache(lambda word: prober([each for half in word for each in halves[half]], seed))
        self._is_half = whole.eps > 1e-4
        # In a half type, a right answer may be a wrong one in another batch.
        coarse = 0.25 if method == "metrics" and self._is_half else 2 * whole.eps
        self._tolerance = max(_TOLERANCE.get(device.type, _TOLERANCE["cuda"]), coarse)
        self._defects: dict[str, float] = {}
        self.is_inconclusive = False

    def is_gross(self, name: str) -> bool:
        return self._defects.get(name, _GROSS) >= _GROSS

    def findings_of_one_sample(self) -> Iterator[tuple[str, Finding]]:
        """No pass may hold more, so only the way in which a sum came about can tell."""
        for name, divisor in self._whole.divisors.items():
            if divisor == 1 or (name in self._whole.counts and divisor >= self._whole.counts[name]):
                yield name, self._not_a_sum(name, "is a mean")

    def findings(self) -> Iterator[tuple[str, Finding]]:
        whole, first, second = self._whole, self._probe("A"), self._probe("B")
        if first and second and first.normalized + second.normalized != whole.normalized:
            yield _PADDED_NORM, Finding(Kind.INTERACTION, _PADDED_NORM)
        for name, total in whole.sums.items():
            if first is None or second is None:
                finding = self._diagnose(name)  # As F.batch_norm does, it refuses so few samples.
            elif any(name in each.sums and each.sums[name].shape != total.shape for each in (first, second)):
                finding = self._of_another_shape(name)
            else:
                finding = self._compare(name, first, second)
            if finding:
                yield name, finding

    def _compare(self, name: str, first: Probe, second: Probe) -> Finding | None:
        whole = self._whole
        total, parts = whole.sums[name], [_sum(each, name) for each in (first, second)]
        defect, is_zero = self._defect(name, [total], parts), not total.nan_to_num().any()
        is_tiny = self._defect(name, [total], [2 * total]) <= 1
        if 0 < first.divisors.get(name, 0) < whole.divisors.get(name, 0) and (defect > 1 or is_tiny):
            return self._not_a_sum(name, "is a mean")
        counts = [each.counts.get(name, 0) for each in (first, second)]
        if defect > 1:
            self._defects[name] = defect
            return self._diagnose(name)
        if min(counts) > 1 and not np.isclose(sum(counts), whole.counts.get(name, 0), rtol=1e-4):
            return Finding(
                Kind.INTERACTION, f"counts() gives '{name}' other items for a batch than for its halves"
            )
        # A mean of nothing but wrong answers is 0 too, and a draw may have turned mixup off.
        self.is_inconclusive |= whole.draws is not None or (is_zero and self._method == "metrics")
        return None

    def _diagnose(self, name: str) -> Finding | None:
        whole, swapped, firsts, seconds = self._whole, *map(self._probe, ("BA", "AA", "BB"))
        if swapped is None or firsts is None or seconds is None:
            return None
        same = partial(self._agree, name)
        ab, ba, aa, bb = (_sum(each, name) for each in (whole, swapped, firsts, seconds))
        first, second = self._probe("A"), self._probe("B")
        is_symmetric, is_linear = same([ab], [ba]), same([ab, ba], [aa, bb])
        if first is not None and second is not None:
            a, b = _sum(first, name), _sum(second, name)
            figures = (
                f": {len(self._numbers)} samples give {ab.sum():.6g}, and their halves {(a + b).sum():.6g}"
            )
            if same([aa], [a]) and same([bb], [b]) and not same([a, b], []):
                return self._not_a_sum(name, f"does not grow with the batch, as a mean does not{figures}")
            # In-batch negatives look linear while all rows are alike, but grow faster than a sum.
            if is_linear and is_symmetric and (a + b - ab).sum() > 0:
                return self._not_a_sum(name, f"has a mean or a penalty in it{figures}")
        elif is_linear:
            return None
        else:
            figures = ""
        if not is_symmetric:
            # Noise goes by a sample's place in the batch. That is linear, if all batches get the same noise.
            if is_linear or any(each.draws != whole.draws for each in (swapped, firsts, seconds)):
                return None
            again = self._prober.in_a_row(self._numbers, self._seed, 2)
            if not (again and all(same([ab], [_sum(each, name)]) for each in again)):
                return None
        what = f"the rows of {_ROWS} depend" if name == _ROWS else f"'{name}' from {self._method}() depends"
        return Finding(
            Kind.INTERACTION,
            f"{what} on which samples share a pass, as with mixup, F.batch_norm, in-batch negatives or padding "
            f"that is not masked{figures if name != _ROWS else ''}",
        )

    def _defect(self, name: str, left: list[Tensor], right: list[Tensor]) -> float:
        """How far two sums are apart, in tolerances."""
        scale = max(float(sum(each.abs().sum() for each in side)) for side in (left, right))
        # Terms of opposite signs leave a small sum with the rounding of large ones.
        floor = self._whole.counts.get(name, len(self._numbers)) * (0.25 if self._is_half else 0.01)
        if not np.isfinite(scale):
            return 0.0
        gap = float(torch.as_tensor(sum(left) - sum(right)).abs().sum())
        return gap / (self._tolerance * max(scale, floor, 1e-30))

    def _agree(self, name: str, left: list[Tensor], right: list[Tensor]) -> bool:
        return self._defect(name, left, right) <= 1

    def _not_a_sum(self, name: str, fault: str) -> Finding:
        advice = _AS_A_SUM if self._method == "losses" else _METRICS_AS_SUMS
        return Finding(
            Kind.NOT_A_SUM,
            f"task: '{name}' from {self._method}() {fault}. The result would depend on batch.mbs. {advice}",
        )

    def _of_another_shape(self, name: str) -> Finding:
        return Finding(
            Kind.NOT_A_SUM,
            f"task: '{name}' from metrics() changes its shape with the batch, as one value for each sample does, "
            f"so it cannot be summed. Give it a fixed shape. {_METRICS_AS_SUMS}",
        )


def _sum(probe: Probe, name: str) -> Tensor:
    return probe.sums.get(name, torch.zeros((), dtype=torch.float64))
