"""A torch.profiler trace of a few steps, for chrome://tracing or Perfetto."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_WARM_UP_STEPS, _TRACED_STEPS = 2, 3


@contextmanager
def tracing(path: Path | None, steps: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. A short run gives up warm-up before it gives up the trace."""
    if path is None or not steps:
        yield lambda: None
        return
    warm_up = max(0, min(_WARM_UP_STEPS, steps - _TRACED_STEPS))
    schedule = torch.profiler.schedule(wait=0, warmup=warm_up, active=_TRACED_STEPS, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path))
    ) as profiler:
        yield profiler.step
