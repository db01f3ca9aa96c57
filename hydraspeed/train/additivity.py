"""Compares one batch with its halves. Every rank makes each call, and all go by rank 0's numbers.

A sum over samples is additive: for two small batches A and B, f(AB) = f(A) + f(B). Those three calls clear an honest
task. Where that fails, f(BA), f(AA) and f(BB) tell a mean from samples that interact, and both from mere noise.
"""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from hydraspeed.train.probes import Probe, Prober, Round
from hydraspeed.train.split_rules import Finding, Kind

# Relative. A GPU's convolutions and attention round with the batch's size, also in fp32.
_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-3}
# A defect below this many tolerances has to show on other samples too.
_GROSS = 10
ROWS = "represent()"
PADDED_NORM = "BatchNorm takes statistics of the padding too, which depends on a micro-batch's longest sample"
_MIXED = "the layers' inputs"
_AS_WITH = (
    "on which samples share a pass, as with mixup, F.batch_norm, in-batch negatives or unmasked padding"
)
_OF_ANOTHER_SHAPE = (
    "changes its shape with the batch, as one value for each sample does. Give it a fixed shape"
)
_AS_A_SUM = (
    'Write it as a sum: reduction="sum" or .sum() for a mean, with the number of items from counts() if those are '
    "not samples, and `penalty * len(batch)` for a term that does not depend on the samples."
)
_METRICS_AS_SUMS = (
    "Return sums, such as (guess == label).sum(), which are divided for you. For an F1 or an AUC, write "
    "predict(model, batch) and compute_metrics(predictions)."
)


class Comparison:
    def __init__(
        self,
        prober: Prober,
        numbers: list[int],
        round: Round,
        whole: Probe,
        method: str,
        device: torch.device,
    ) -> None:
        self._prober, self._numbers, self._round = prober, numbers, round
        self._whole, self._method = whole, method
        halves = {"A": numbers[: len(numbers) // 2], "B": numbers[len(numbers) // 2 :]}
        self._probe = cache(lambda word: prober([each for half in word for each in halves[half]], round))
        self._is_half = whole.eps > 1e-4
        # In a half type, a right answer may be a wrong one in another batch.
        coarse = 0.25 if method == "metrics" and self._is_half else 2 * whole.eps
        self._tolerance = max(_TOLERANCE.get(device.type, _TOLERANCE["cuda"]), coarse)
        # The names whose finding may be chance.
        self.doubtful: set[str] = set()
        # Whether a sum is 0 or NaN, which anything would make of so few samples.
        self.is_empty = any(not each.nan_to_num(0, 0, 0).any() for each in whole.sums.values())
        self.has_met_noise = False

    def findings(self) -> Iterator[tuple[str, Finding]]:
        whole, is_single = self._whole, len(self._numbers) == 1
        first, second = (None, None) if is_single else map(self._probe, "AB")
        if is_single and whole.in_vain:
            yield _MIXED, Finding(Kind.INTERACTION, f"{self._method}() or collate() {whole.in_vain}")
        for name, total in whole.sums.items():
            if (
                first is None
                or second is None
                or not (_sum(first, name).sum() + _sum(second, name).sum()).isfinite()
            ):
                # As F.batch_norm does, it may refuse so few samples.
                finding = self._by_its_origin(name) or (None if is_single else self._diagnose(name, None))
            elif any(name in each.sums and each.sums[name].shape != total.shape for each in (first, second)):
                finding = self._not_a_sum(name, _OF_ANOTHER_SHAPE)
            else:
                finding = self._compare(name, first, second)
            if finding:
                yield name, finding
        if first and second and first.normalized + second.normalized != whole.normalized:
            yield PADDED_NORM, Finding(Kind.INTERACTION, PADDED_NORM)
        if first and second and self._method == "losses" and (finding := self._compare_inputs(first, second)):
            yield _MIXED, finding

    def _by_its_origin(self, name: str) -> Finding | None:
        """With no halves to compare, only the way in which a number came about can tell."""
        mean, count = self._whole.means.get(name), self._whole.counts.get(name, 0)
        if mean is None or mean.how == "scaled":
            return None
        # Some of the items of a mean may be ignored.
        is_over_items = count > 1 and (mean.divisor >= count if mean.how == "mean" else mean.divisor == count)
        return (
            self._not_a_sum(name, "is a mean")
            if is_over_items or mean.divisor == len(self._numbers)
            else None
        )

    def _compare(self, name: str, first: Probe, second: Probe) -> Finding | None:
        whole = self._whole
        total, parts = whole.sums[name], (_sum(first, name), _sum(second, name))
        defect, is_tiny = self._defect(name, [total], [*parts]), self._agree(name, [total], [2 * total])
        means = first.means.get(name), whole.means.get(name)
        if means[0] and means[1] and means[0].divisor * 1.01 < means[1].divisor and (defect > 1 or is_tiny):
            return self._not_a_sum(name, "is a mean")
        if defect > 1:
            self.doubtful |= {name} if defect < _GROSS else set()
            return self._diagnose(name, parts)
        counts = [each.counts.get(name, 0) for each in (first, second)]
        if min(counts) > 1 and not np.isclose(sum(counts), whole.counts.get(name, 0), rtol=1e-4):
            return Finding(
                Kind.INTERACTION, f"counts() gives '{name}' other items for a batch than for its halves"
            )
        return None

    def _compare_inputs(self, first: Probe, second: Probe) -> Finding | None:
        """Of the first layer that gets other rows. Those that are padded otherwise go by other names."""
        for name, total in self._whole.inputs.items():
            if name in first.inputs and name in second.inputs:
                defect = self._defect(name, [total], [first.inputs[name], second.inputs[name]])
                if defect > (2 if self._is_half else _GROSS):
                    self.doubtful |= {_MIXED} if self._is_half else set()
                    return self._diagnose(name, None)
        return None

    def _diagnose(self, name: str, halves: tuple[Tensor, Tensor] | None) -> Finding | None:
        whole, swapped, firsts, seconds = self._whole, *map(self._probe, ("BA", "AA", "BB"))
        if swapped is None or firsts is None or seconds is None:
            return None
        if name in whole.inputs and not all(name in each.inputs for each in (swapped, firsts, seconds)):
            return None
        same, figures = partial(self._agree, name), ""
        ab, ba, aa, bb = (_sum(each, name) for each in (whole, swapped, firsts, seconds))
        is_symmetric, is_linear = same([ab], [ba]), same([ab, ba], [aa, bb])
        if whole.draws is not None:  # Weak noise hides in the tolerance.
            is_symmetric = self._defect(name, [ab], [ba]) < 0.03
        if is_symmetric and not self._repeats(name, times=1):
            self.has_met_noise = True
            return None
        if halves is not None:
            a, b = halves
            figures = (
                f": {len(self._numbers)} samples give {ab.sum():.6g}, and their halves {(a + b).sum():.6g}"
            )
            if same([aa], [a]) and same([bb], [b]) and not same([a, b], []):
                self.doubtful.discard(name)
                return self._not_a_sum(name, f"does not grow with the batch, as a mean does not{figures}")
            # In-batch negatives look linear while all rows are alike, but grow faster than a sum.
            if is_linear and is_symmetric and (a + b - ab).sum() > 0:
                self.doubtful |= {name} if whole.draws else set()
                return self._not_a_sum(name, f"has a mean or a penalty in it{figures}")
        # Noise goes by a sample's place in the batch. That is linear, if all batches get the same noise.
        if is_linear and (halves is None or whole.draws or not is_symmetric):
            self.has_met_noise = True
            return None
        if not is_symmetric and not self._repeats(name, swapped, firsts, seconds, times=2):
            self.has_met_noise = True
            return None
        if name in whole.inputs:
            return Finding(Kind.INTERACTION, f"the input of the layer {name.split()[0]} depends {_AS_WITH}")
        if name == ROWS:
            return Finding(Kind.INTERACTION, f"the rows of {ROWS} depend {_AS_WITH}")
        return Finding(Kind.INTERACTION, f"'{name}' from {self._method}() depends {_AS_WITH}{figures}")

    def _repeats(self, name: str, *others: Probe, times: int) -> bool:
        """Whether all batches of this size draw the same numbers. A second time shows the task's own generator."""
        if any(each.draws != self._whole.draws for each in others):
            return False
        again = self._prober.in_a_row(self._numbers, self._round, times)
        first = _sum(self._whole, name)
        return bool(again) and all(self._defect(name, [first], [_sum(each, name)]) < 0.03 for each in again)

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


def _sum(probe: Probe, name: str) -> Tensor:
    return probe.sums.get(name, probe.inputs.get(name, torch.zeros((), dtype=torch.float64)))
