"""Tells a gradient norm that stands far above the recent ones. All ranks have the same norms, to the bit."""

import statistics
from collections import deque
from typing import Any

_WINDOW, _FEWEST = 50, 5


class Spikes:
    def __init__(self, factor: float | None) -> None:
        self._factor = factor
        # Kept even without a factor, for a run that goes on from this one with one.
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self.count = 0

    def observe(self, norm: float) -> bool:
        """Whether this finite norm is a spike. It joins the others either way, so a lasting rise ends the skipping."""
        is_spike = (
            self._factor is not None
            and len(self._norms) >= _FEWEST
            and 0 < self._factor * statistics.median(self._norms) < norm
        )
        self._norms.append(norm)
        self.count += is_spike
        return is_spike

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self._norms), "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._norms, self.count = deque(state["norms"], _WINDOW), state["count"]
