"""When the C heap's free pages go back to the system."""

import ctypes
import os
from contextlib import suppress

import psutil

_SLACK = 64 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def trim() -> None:
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_pages() -> None:
    """glibc hands a pass's activations back, and the next pass pays for each page again: a tenth of a CPU's step."""
    trim()  # What loading the model has left.
    if not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            # Setting either stops glibc from raising the first, whose highest value this is.
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


class HeapTrimmer:
    """glibc seldom reuses a freed block's weights, and so a rank on a CPU would come to hold the whole model.

    Pages cost time to get back, so this trims only when the process has outgrown the most that it has needed.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._needed = self._process.memory_info().rss

    def __call__(self) -> None:
        if self._process.memory_info().rss > self._needed + _SLACK:
            trim()
            self._needed = max(self._needed, self._process.memory_info().rss)
