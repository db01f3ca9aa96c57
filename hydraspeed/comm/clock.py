"""Splits a step's time into phases. It runs only on the steps that are timed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

from hydraspeed.accelerator import Accelerator

_IDLE = nullcontext()


class Clock:
    """It reads all its marks at the end, so that the host never waits for a GPU in mid-step."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        # When each phase began.
        self._marks: list[tuple[str, Any]] = []

    def start(self) -> None:
        # Phases also begin on FSDP's streams, whose marks would be out of order.
        self._stream = self._accelerator.stream()
        self._marks = [("", self._accelerator.mark(self._stream))]

    def stop(self) -> dict[str, float]:
        """Seconds by phase. Those under the empty name belong to none."""
        self._mark("")
        (names, marks), self._marks = zip(*self._marks, strict=True), []
        seconds: dict[str, float] = defaultdict(float)
        for name, (began, ended) in zip(names, pairwise(self._accelerator.seconds(marks)), strict=False):
            seconds[name] += ended - began
        return seconds

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Phases nest, and time counts toward the innermost."""
        return self._timed(name, outer=self._marks[-1][0]) if self._marks else _IDLE

    @contextmanager
    def _timed(self, name: str, outer: str) -> Iterator[None]:
        self._mark(name)
        try:
            yield
        finally:
            self._mark(outer)

    def _mark(self, name: str) -> None:
        if self._marks:
            self._marks.append((name, self._accelerator.mark(self._stream)))
