"""What a logged step reports about speed, memory and the wire."""

import time

from hydraspeed.comm.team import Team
from hydraspeed.engine.engine import Engine
from hydraspeed.tracking.memory import peak_mb

# An audit exchanges the gradient a second time, so audits are this far apart.
_STEPS_BETWEEN_AUDITS = 200


class Meter:
    """Times the steps themselves. Validation and saving lie between `stop` and the next `start`."""

    def __init__(self, engine: Engine, team: Team, batch_size: int) -> None:
        self._engine = engine
        self._courier = engine._strategy.courier
        self._team = team
        self._batch_size = batch_size
        self._began = self._seconds = self._total_seconds = 0.0
        self._steps = self._total_steps = 0
        self._next_audit = 0
        self._auditing = False

    def start(self, step: int, logged: bool) -> None:
        self._courier.bytes_sent = 0
        self._auditing = logged and step >= self._next_audit
        if self._auditing:
            self._next_audit = step + _STEPS_BETWEEN_AUDITS
            self._courier.start_audit()
        self._began = time.perf_counter()

    def stop(self) -> None:
        seconds = time.perf_counter() - self._began
        self._seconds += seconds
        self._steps += 1
        # A process's first step pays for allocating, so it counts toward the total only if it is alone.
        self._total_seconds = seconds + (self._total_seconds if self._total_steps > 1 else 0.0)
        self._total_steps += 1

    def read(self) -> dict[str, float]:
        """The figures since the last reading. Every rank calls this."""
        seconds, peak = self._team.max([self._seconds, peak_mb(self._engine.device)])
        metrics = {
            "perf/samples_per_s": self._steps * self._batch_size / seconds,
            "perf/peak_memory_mb": peak,
            "comm/bytes": self._courier.bytes_sent,
        }
        if self._auditing:
            metrics["comm/rel_error"] = self._courier.finish_audit()
        self._seconds, self._steps = 0.0, 0
        return metrics

    @property
    def samples_per_s(self) -> float | None:
        if not self._total_steps:
            return None
        return max(1, self._total_steps - 1) * self._batch_size / self._total_seconds
