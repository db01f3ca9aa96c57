"""Splits a step's time into phases. It runs only on the steps that are logged."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_IDLE = nullcontext()


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] | None = None
        self._current = ""
        self._since = 0.0

    def start(self) -> None:
        self._seconds = defaultdict(float)
        self._current, self._since = "", self._now()

    def stop(self) -> dict[str, float]:
        """Seconds by phase. Those under the empty name belong to none."""
        self._switch("")
        seconds, self._seconds = self._seconds, None
        return seconds or {}

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Phases nest, and time counts toward the innermost."""
        return _IDLE if self._seconds is None else self._timed(name)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, name: str) -> str:
        outer, now = self._current, self._now()
        if self._seconds is not None:
            self._seconds[outer] += now - self._since
        self._current, self._since = name, now
        return outer

    def _now(self) -> float:
        if self._device.type == "cuda":
            # Only this stream, so that the exchange still overlaps it.
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()
