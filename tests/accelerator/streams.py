"""Streams and events, as vector clocks."""

import itertools
import os
import sys
import threading
import time
from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
_numbers = itertools.count()
_thread = threading.local()


class Violation(BaseException):
    """No Exception, so that the product cannot take it for a failure of its own and go on."""


class Timeline:
    """The host or a stream. `clock` has, for each timeline, the last of its ticks that this one is sure to follow."""

    def __init__(self, name):
        self.name, self.clock = name, {}

    def follow(self, clock):
        for timeline, tick in list(clock.items()):
            if tick > self.clock.get(timeline, 0):
                self.clock[timeline] = tick

    def follows(self, timeline, tick):
        return self.clock.get(timeline, 0) >= tick

    def tick(self):
        self.follow(host.clock)  # The host launches it.
        self.clock[self] = self.clock.get(self, 0) + 1


class Host(Timeline):
    def __init__(self):
        super().__init__("the host")
        # Where it has waited for the device.
        self.syncs = []

    def wait_for(self, *clocks):
        self.syncs.append(caller())
        for clock in clocks:
            self.follow(clock)


class Stream(Timeline):
    device, device_index, cuda_stream = DEVICE, DEVICE.index, 0

    def __init__(self, device=None, priority=0):
        super().__init__(f"stream {next(_numbers)}")

    def wait_stream(self, other):
        self.follow(other.clock)

    def wait_event(self, event):
        self.follow(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host.wait_for(self.clock)

    def is_capturing(self):
        return False


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self._is_timed, self._time = {}, enable_timing, None

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.tick()
        self.clock, self._stream, self._time = dict(stream.clock), stream, time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """The device is as late as it may be."""
        return not self.clock or host.follows(self._stream, self.clock[self._stream])

    def synchronize(self):
        host.wait_for(self.clock)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise Violation("elapsed_time() needs two timed events that are known to have happened.")
        return (end._time - self._time) * 1e3


host, default_stream = Host(), Stream()
# Those that the host may not have waited for.
busy = set()


def current_stream(device=None):
    return getattr(_thread, "stream", default_stream)


@contextmanager
def on_stream(stream):
    outer, _thread.stream = current_stream(), stream or current_stream()
    try:
        yield
    finally:
        _thread.stream = outer


def synchronize(device=None):
    host.wait_for(*(stream.clock for stream in busy))
    busy.clear()


def caller():
    """The nearest line outside torch and this simulation."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSED_OVER):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"


_PASSED_OVER = (
    *("torch", "contextlib"),
    *(f"{__package__}.{name}" for name in ("streams", "memory", "operations", "nccl", "cuda")),
)
