"""Decides which trials to run, and which candidate wins. Pure: no torch, no clock, no files.

The same results lead to the same trials, so a sweep that was interrupted goes on by replaying its results.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.evidence import Evidence

# Candidates this close to the leader are measured again, in turns.
_CLOSE, _FINALISTS = 0.15, 3
# They take the most rounds only while the rounds disagree on who is fastest.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
# Among candidates this close to the fastest, the one with the least memory wins, unless that is as close.
_TIE = 0.02
# Two measurements of one candidate that differ by this factor show that the machine's speed has changed.
_DRIFT = 1.25
# No disturbance makes a size this many times slower than the best, and its trials are the longest of all.
_HOPELESS = 10
_MOST_CONTENDERS, _LEVELLING_ROUNDS = 12, 2
_CLIMB_FACTOR, _APART = 4, 1.2
# A prediction rules a size out only when it is this far above the limit.
_PREDICTION_SLACK = 1.05

# How much a stretch of untried sizes promises, its two ends, and its candidates.
Gap = tuple[float, float, float, list[Candidate]]


@dataclass(frozen=True)
class VariantSizes:
    """One variant's candidates, by ascending size."""

    candidates: list[Candidate]
    # Variants that compute the same, and are no slower at any size that fits them.
    outrun_by: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rules:
    exhaustive: bool
    memory_limit_mb: float = math.inf
    max_trials: int = 12
    plateau: float = 0.03


@dataclass(frozen=True)
class Plan:
    # A rank's predicted peak of tensors. Missing or 0 where it is not known.
    tensors_mb: Mapping[Candidate, float] = field(default_factory=dict)
    # What a rank holds before it has a model.
    runtime_mb: float = 0


def highest_speed(speeds: Mapping[int, float], size: int) -> float:
    """That a size between two measured ones can have.

    A pass never gets shorter as it grows, and a further sample never costs less than the one before. So its time
    lies above the line through any two sizes on one side.
    """
    below, above = ([each for each in sorted(speeds) if (each < size) == side] for side in (True, False))
    times = {each: each / speed for each, speed in speeds.items()}
    bounds = [times[below[-1]]]
    for near, *others in (below[::-1], above):
        # Close sizes would make the slope follow the noise.
        if far := next((each for each in others if max(each / near, near / each) >= _APART), None):
            bounds.append(times[near] + (times[far] - times[near]) / (far - near) * (size - near))
    return size / max(bounds)


class Search:
    def __init__(
        self,
        variant_sizes: Sequence[VariantSizes],
        rules: Rules,
        evidence: Evidence,
        plan: Plan | None = None,
    ) -> None:
        self._variant_sizes = variant_sizes
        self._rules = rules
        self._plan = plan or Plan()
        self._evidence = evidence
        self._all = [candidate for variant in variant_sizes for candidate in variant.candidates]

    def run(self) -> Candidate | None:
        self._explore()
        if self._plan_was_wrong():
            self._explore()
        winner = self._confirmed_winner()
        for variant in self._variant_sizes:
            self._explain_the_rest(variant.candidates)
        return winner

    def _explore(self) -> None:
        # So each comes after all that outrun it.
        for variant in sorted(self._variant_sizes, key=lambda each: len(each.outrun_by)):
            self._prune(variant)
            if self._rules.exhaustive:
                for candidate in variant.candidates:
                    if self._evidence.untried([candidate]) and not self._is_too_much(
                        self._planned_mb(candidate)
                    ):
                        self._try(candidate)
            else:
                self._climb(variant.candidates)
                self._narrow(variant.candidates)
            self._remeasure_best(variant.candidates)

    def _plan_was_wrong(self) -> bool:
        """A prediction never removes the last candidate: if none has worked, the smallest is tried after all."""
        evidence = self._evidence
        while not evidence.working(self._all) and (
            left := [*filter(self._planned_mb, evidence.untried(self._all))]
        ):
            if self._try(smallest := min(left, key=self._planned_mb)):
                return True
            if evidence.status(smallest) == "oom":
                break
        return False

    def _try(self, candidate: Candidate, rehearse: bool = False) -> bool:
        evidence, sizes = self._evidence, self._variant_sizes[candidate.variant].candidates
        result = evidence.measure(candidate, rehearse)
        if result.status == "oom":
            evidence.skip(
                sizes[sizes.index(candidate) :], f"above mbs {candidate.mbs}, which ran out of memory"
            )
        elif result.status == "inaccurate":
            evidence.skip(sizes, f"its wire type was too inaccurate at mbs {candidate.mbs}")
        elif evidence.is_general_fault(result):
            evidence.skip(sizes, "every trial so far has failed in the same way")
        return result.status == "ok"

    def _prune(self, variant: VariantSizes) -> None:
        for rival in (self._variant_sizes[index].candidates for index in variant.outrun_by):
            fitting = self._evidence.working(rival)
            if not fitting:
                continue
            too_large = [
                each for each in rival if each.mbs > fitting[-1].mbs and self._lacks_memory(each, rival)
            ]
            still_rising = self._evidence.speed(fitting[-1]) >= self._evidence.speed(self._best(rival)) * (
                1 - _CLOSE
            )
            floor = fitting[-1].mbs if too_large and still_rising else math.inf
            reason = "it trades time for memory, and " + (
                "this size fits without that" if floor < math.inf else "memory did not limit the speed"
            )
            self._evidence.skip([each for each in variant.candidates if each.mbs <= floor], reason)

    def _climb(self, sizes: list[Candidate]) -> None:
        """Up in large strides, until the speed levels off or the memory would run out."""
        evidence, reached = self._evidence, 0
        while self._has_budget(sizes) and (above := [c for c in self._open(sizes) if c.mbs > reached]):
            previous = evidence.working(sizes)
            within_stride = [each for each in above if each.mbs <= _CLIMB_FACTOR * reached]
            # Without two points to predict memory from, a large stride is a leap in the dark.
            if len(previous) < 2 and reached > 1:
                within_stride = [each for each in within_stride if each.mbs <= 2 * reached]
            candidate = within_stride[-1] if within_stride else above[0]
            reached = candidate.mbs
            if self._try(candidate) and previous and self._is_level(previous[-1], candidate):
                evidence.skip(sizes[sizes.index(candidate) :], f"the speed had levelled off by mbs {reached}")
                return

    def _is_level(self, lower: Candidate, upper: Candidate) -> bool:
        def is_on_plateau() -> bool:
            return self._evidence.speed(upper) < self._evidence.speed(lower) * (1 + self._rules.plateau)

        if upper.mbs < 2 * lower.mbs or not is_on_plateau():
            return False
        return self._cannot_win(upper) or (self._try(upper) and is_on_plateau())

    def _cannot_win(self, candidate: Candidate) -> bool:
        best = self._best(self._variant_sizes[candidate.variant].candidates)
        return self._evidence.speed(candidate) * _HOPELESS < self._evidence.speed(best)

    def _narrow(self, sizes: list[Candidate]) -> None:
        """Halve the gaps beside the best size so far, for as long as one may hide a faster size."""
        while self._has_budget(sizes):
            self._remeasure_best(sizes)
            gaps = self._gaps(sizes)
            if not gaps:
                return
            _, low, high, inside = max(gaps, key=lambda gap: gap[0])
            self._try(min(inside, key=lambda each: abs(math.log(each.mbs**2 / (low * high)))))

    def _gaps(self, sizes: list[Candidate]) -> list[Gap]:
        evidence, open_sizes = self._evidence, self._open(sizes)
        if not (working := evidence.working(sizes)):
            return [(1.0, open_sizes[0].mbs, open_sizes[0].mbs, open_sizes)] if open_sizes else []
        best, speeds = self._best(sizes), {each.mbs: evidence.speed(each) for each in working}
        gaps: list[Gap] = []
        for neighbour, upward in zip(self._neighbours(sizes), (False, True), strict=True):
            far = neighbour.mbs if neighbour else math.inf if upward else 0
            inside = [each for each in open_sizes if min(best.mbs, far) < each.mbs < max(best.mbs, far)]
            if inside and neighbour is None:
                # Nothing beyond has worked. Where memory ends the climb, the speed is still rising.
                edge = inside[-1 if upward else 0].mbs
                gaps.append((math.inf if upward else 1.0, best.mbs, edge, inside))
                continue
            gains = {each: highest_speed(speeds, each.mbs) / speeds[best.mbs] for each in inside}
            if hopeful := [each for each in inside if gains[each] > 1 + self._rules.plateau / 3]:
                gaps.append((max(gains.values()), hopeful[0].mbs, hopeful[-1].mbs, hopeful))
        return gaps

    def _remeasure_best(self, sizes: list[Candidate]) -> None:
        """One disturbed measurement can hide the true peak, which then lies next to the apparent one."""
        while len(self._evidence.working(self._all)) > 1 and self._evidence.working(sizes):
            near = filter(None, (self._best(sizes), *self._neighbours(sizes)))
            doubtful = [
                each
                for each in near
                if self._evidence.times_measured(each) < 2 and not self._cannot_win(each)
            ]
            if not doubtful:
                return
            for candidate in doubtful:
                self._try(candidate)

    def _round(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those that still work. In turning order, so that a machine that is speeding up favours nobody."""
        return [each for each in candidates[::-1] if self._try(each)]

    def _remeasure_after_drift(self) -> None:
        """After the machine's speed has changed, measure anew those that may only have had a worse moment."""
        evidence, drift = self._evidence, self._evidence.drift()
        contenders = self._within(1 - 1 / drift)[:_MOST_CONTENDERS]
        if drift < _DRIFT or len(contenders) < 2:
            return
        leading_speed = evidence.speed(contenders[0])
        for _ in range(_LEVELLING_ROUNDS):
            contenders = self._round(contenders)
        evidence.rank_by_latest(contenders, _LEVELLING_ROUNDS, leading_speed)

    def _compare_finalists(self, finalists: list[Candidate]) -> None:
        evidence, wins = self._evidence, Counter[Candidate]()
        if len(finalists) < 2:
            return
        leading_speed = evidence.speed(finalists[0])
        for _ in range(_MOST_ROUNDS):
            finalists = self._round(finalists)
            if len(finalists) < 2:
                return
            wins[max(finalists, key=lambda each: evidence.latest_speeds(each, 1))] += 1
            (_, most), *others = wins.most_common()
            if most - sum(count for _, count in others[:1]) >= _FEWEST_ROUNDS:
                break
        evidence.rank_by_rounds(finalists, wins.total(), leading_speed)

    def _confirmed_winner(self) -> Candidate | None:
        evidence = self._evidence
        self._remeasure_after_drift()
        self._compare_finalists(self._within(_CLOSE)[:_FINALISTS])
        while tied := self._within(_TIE):
            least = min(map(evidence.memory, tied))
            winner = next(each for each in tied if evidence.memory(each) <= least * (1 + _TIE))
            if self._try(winner, rehearse=True):
                return winner
            for variant in self._variant_sizes if not self._rules.exhaustive else ():
                self._narrow(variant.candidates)
        return None

    def _explain_the_rest(self, sizes: list[Candidate]) -> None:
        evidence = self._evidence
        for candidate in evidence.untried(sizes):
            if self._is_too_much(planned := self._planned_mb(candidate)):
                reason = f"predicted by the plan to need {planned:,.0f} MB, above the memory limit"
            elif self._is_too_much(predicted := self._predicted_mb(candidate, sizes)):
                reason = f"predicted to need {predicted:,.0f} MB, above the memory limit"
            elif evidence.working(sizes):
                reason = f"the speed peaks or levels off near mbs {self._best(sizes).mbs}"
            else:
                reason = "autotune.max_trials were used up"
            evidence.skip([candidate], reason)

    def _within(self, margin: float) -> list[Candidate]:
        """The working candidates within `margin` of the fastest, the fastest first."""
        ranked = sorted(self._evidence.working(self._all), key=self._evidence.speed, reverse=True)
        return [
            each
            for each in ranked
            if self._evidence.speed(each) >= self._evidence.speed(ranked[0]) * (1 - margin)
        ]

    def _best(self, sizes: list[Candidate]) -> Candidate:
        return max(self._evidence.working(sizes), key=self._evidence.speed)

    def _neighbours(self, sizes: list[Candidate]) -> tuple[Candidate | None, Candidate | None]:
        """The working sizes just below and above the best."""
        padded = [None, *self._evidence.working(sizes), None]
        position = padded.index(self._best(sizes))
        return padded[position - 1], padded[position + 1]

    def _has_budget(self, sizes: list[Candidate]) -> bool:
        return sum(self._evidence.times_measured(each) > 0 for each in sizes) < self._rules.max_trials

    def _open(self, sizes: list[Candidate]) -> list[Candidate]:
        return [each for each in self._evidence.untried(sizes) if not self._lacks_memory(each, sizes)]

    def _lacks_memory(self, candidate: Candidate, sizes: list[Candidate]) -> bool:
        predicted = max(self._planned_mb(candidate), self._predicted_mb(candidate, sizes))
        return self._is_too_much(predicted) or self._evidence.status(candidate) == "oom"

    def _is_too_much(self, predicted_mb: float) -> bool:
        return predicted_mb > self._rules.memory_limit_mb * _PREDICTION_SLACK

    def _planned_mb(self, candidate: Candidate) -> float:
        """Its tensors, and the least that any trial has needed beside its own. 0 where the plan cannot say."""
        evidence, plan = self._evidence, self._plan
        if not (tensors := plan.tensors_mb.get(candidate, 0)):
            return 0.0
        # A trial that ran out of memory may have ended before its peak.
        beside = (
            max(
                evidence.memory(each) - planned,
                plan.runtime_mb if evidence.status(each) == "oom" else -math.inf,
            )
            for each, planned in plan.tensors_mb.items()
            if planned and evidence.status(each) in ("ok", "oom")
        )
        return tensors + min(beside, default=plan.runtime_mb)

    def _predicted_mb(self, candidate: Candidate, sizes: list[Candidate]) -> float:
        """On the line through the smallest and largest size that fit. 0 where there is nothing to go by."""
        fitting, memory = self._evidence.working(sizes), self._evidence.memory
        if len(fitting) < 2 or candidate.mbs <= fitting[-1].mbs:
            return 0.0
        low, high = fitting[0], fitting[-1]
        return memory(high) + (memory(high) - memory(low)) / (high.mbs - low.mbs) * (candidate.mbs - high.mbs)
