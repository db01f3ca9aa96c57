"""Notices a rank that the others wait for in step after step. Pure arithmetic."""

from collections.abc import Sequence
from statistics import median

_SLOWER_BY, _AT_LEAST_S = 1.5, 0.005
# Each slow step counts 1 toward this, and any other takes a few away, so that one hiccup hides nothing.
_STEPS, _FORGIVEN = 20, 4
_STEPS_BETWEEN_LOOKS = 10


class Stragglers:
    def __init__(self) -> None:
        self._scores: dict[int, int] = {}
        self._named: set[int] = set()

    def wants(self, step: int) -> bool:
        """Timing a step costs a message, so all are timed only while a rank is under suspicion."""
        return bool(self._scores) or step % _STEPS_BETWEEN_LOOKS == 0

    def observe(self, work_s: Sequence[float], samples: Sequence[float]) -> tuple[int, float] | None:
        """Each rank's own work in one step. Returns a rank and how many times slower it is, once for each."""
        unnamed = [rank for rank in range(len(work_s)) if rank not in self._named]
        if len(unnamed) < 2:
            return None
        *others, slowest = sorted(unnamed, key=work_s.__getitem__)
        usual_s = median(work_s[rank] for rank in others)
        # A rank that has more samples may take longer.
        due_s = usual_s * max(1.0, samples[slowest] / max(1.0, median(samples[rank] for rank in others)))
        is_slow = work_s[slowest] > max(_SLOWER_BY * due_s, due_s + _AT_LEAST_S)
        score = self._scores.get(slowest, 0) + 1
        self._scores = {rank: each - _FORGIVEN for rank, each in self._scores.items() if each > _FORGIVEN}
        if is_slow and score < _STEPS:
            self._scores[slowest] = score
        elif is_slow:
            self._scores.clear()
            self._named.add(slowest)
            return slowest, work_s[slowest] / max(due_s, 1e-9)
        return None
