"""What a search has learnt so far. Pure: the measuring is the caller's."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from hydraspeed.autotune.candidates import Candidate

Status = Literal["ok", "skipped", "oom", "failed", "timeout", "inaccurate"]

# Small sizes may fail for reasons of their own: BatchNorm refuses the single samples that sizes 1 and 2 make.
_FAILURES_THAT_ARE_GENERAL = 3


@dataclass(frozen=True)
class Result:
    status: Status
    reason: str | None = None
    samples_per_s: float | None = None
    peak_memory_mb: float | None = None
    gradient_error: float | None = None
    log: str | None = None


# The flag asks for a dress rehearsal: a logged step, a validation batch and a checkpoint's copy as well.
Measure = Callable[[Candidate, bool], Result]


class Evidence:
    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._results: dict[Candidate, list[Result]] = defaultdict(list)
        self._skips: dict[Candidate, str] = {}
        self._faults: Counter[str] = Counter()
        self._ranked: dict[Candidate, float] = {}
        self._anything_ran = False

    def measure(self, candidate: Candidate, rehearse: bool = False) -> Result:
        result = self._measure(candidate, rehearse)
        self._results[candidate].append(result)
        self._anything_ran |= result.status == "ok"
        if result.status in ("failed", "timeout"):
            self._faults[_fault(result)] += 1
        return result

    def skip(self, candidates: list[Candidate], reason: str) -> None:
        for candidate in self.untried(candidates):
            self._skips[candidate] = reason

    def untried(self, candidates: list[Candidate]) -> list[Candidate]:
        return [each for each in candidates if not self.times_measured(each) and each not in self._skips]

    def working(self, candidates: list[Candidate]) -> list[Candidate]:
        return [each for each in candidates if self.status(each) == "ok"]

    def times_measured(self, candidate: Candidate) -> int:
        return len(self._results[candidate])

    def status(self, candidate: Candidate) -> Status | None:
        results = self._results[candidate]
        return results[-1].status if results else "skipped" if candidate in self._skips else None

    def speed(self, candidate: Candidate) -> float:
        """The upper median: a busy machine only ever slows a trial, so of two figures the faster is right."""
        return self._ranked.get(candidate) or statistics.median_high(self.latest_speeds(candidate))

    def latest_speeds(self, candidate: Candidate, count: int = 0) -> list[float]:
        """The last `count` measurements, or all."""
        return [result.samples_per_s for result in self._results[candidate] if result.samples_per_s][-count:]

    def rank_by_rounds(self, finalists: list[Candidate], rounds: int, leading_speed: float) -> None:
        """Compare each only with its own round, which shared whatever else the machine was doing then."""
        table = list(zip(*(self.latest_speeds(each, rounds) for each in finalists), strict=True))
        shares = [
            statistics.median(row[index] / sum(row) for row in table) for index in range(len(finalists))
        ]
        self._rank(dict(zip(finalists, shares, strict=True)), leading_speed)

    def rank_by_latest(self, candidates: list[Candidate], count: int, leading_speed: float) -> None:
        """By the fastest of each one's last `count` measurements, whatever the earlier ones said."""
        self._rank({each: max(self.latest_speeds(each, count)) for each in candidates}, leading_speed)

    def drift(self) -> float:
        """The largest factor between two measurements of one candidate."""
        measured = (self.latest_speeds(each) for each in self._results)
        return max((max(speeds) / min(speeds) for speeds in measured if speeds), default=1.0)

    def memory(self, candidate: Candidate) -> float:
        """From the first measurement, which all candidates have had alike."""
        return self._results[candidate][0].peak_memory_mb or 0.0

    def is_general_fault(self, result: Result) -> bool:
        repeats = self._faults[_fault(result)] if result.status in ("failed", "timeout") else 0
        return not self._anything_ran and repeats >= _FAILURES_THAT_ARE_GENERAL

    def verdict(self, candidate: Candidate) -> Result | None:
        results = self._results[candidate]
        if not results:
            return Result("skipped", self._skips[candidate]) if candidate in self._skips else None
        if results[-1].status != "ok":
            return results[-1]
        return replace(results[0], samples_per_s=self.speed(candidate))

    def _rank(self, scores: dict[Candidate, float], leading_speed: float) -> None:
        self._ranked |= {each: leading_speed * score / max(scores.values()) for each, score in scores.items()}


def _fault(result: Result) -> str:
    """The cause, less the sizes and ranks that differ from trial to trial."""
    return re.sub(r"\d+", "", result.reason or "")
