"""Tells the supervisor whether a rank works or waits. Its use of the CPU cannot, as a wait for a GPU spins."""

import sys
import threading
import time
import traceback
from concurrent.futures import Future
from types import CodeType, FrameType

import torch

from hydraspeed.launch.heartbeat import Activity, Heartbeat
from hydraspeed.launch.node import in_background

_SAMPLE_S = 0.1
# A healthy step beats more often, and is left alone.
_QUIET_S = 0.5
# Synchronizing would break the capture of a CUDA graph, which never stays in one call for this long.
_ONE_CALL_S = 10.0
# Not their subpackages, such as torch.distributed.checkpoint, which have real work to do.
_COLLECTIVES = ("torch.distributed", "hydraspeed.comm")


class Sampler:
    """A read of a device can hide in any call. So where a rank stays in one, this asks the device itself."""

    def __init__(self, heartbeat: Heartbeat, timeout_s: float) -> None:
        self._signs = heartbeat.signs
        self._one_call_s = min(_ONE_CALL_S, timeout_s / 10)
        self._device: torch.device | None = None
        self._synchronized: Future[None] | None = None
        self._call: tuple[CodeType, int] | None = None
        self._in_call_since = 0.0
        threading.Thread(target=self._run, name="hydraspeed-sampler", daemon=True).start()

    def watch(self, device: torch.device) -> None:
        self._device, self._signs.has_accelerator = device, device.type != "cpu"

    def _run(self) -> None:
        signs, beats, beaten_at = self._signs, -1, 0.0
        while True:
            now = time.monotonic()
            if signs.beats != beats:
                beats, beaten_at, self._call = signs.beats, now, None
                signs.activity, signs.thread = Activity.IN_USER_CODE, 0
            elif now > beaten_at + _QUIET_S:
                signs.activity = self._look(now)
            if signs.activity != Activity.WAITING:
                signs.worked_at = now
            signs.sampled_at = now
            time.sleep(_SAMPLE_S)

    def _look(self, now: float) -> Activity:
        self._signs.thread, stack = _working_thread()
        if self._synchronized is not None and not self._synchronized.done():
            return Activity.WAITING
        call = (stack[0].f_code, stack[0].f_lasti) if stack else None
        if call != self._call:
            self._call, self._in_call_since = call, now
        activity = _activity_in(stack)
        if activity != Activity.WAITING and self._device and now > self._in_call_since + self._one_call_s:
            device = self._device
            self._synchronized = in_background(lambda: torch.get_device_module(device).synchronize(device))
        return activity


def _working_thread() -> tuple[int, list[FrameType]]:
    """The main thread, or the one that it joins, such as a save's. Its stack is innermost first."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # This very frame: a cycle would keep the other threads' tensors alive.
    thread = threading.main_thread().ident or 0
    for frame in _stack(frames.get(thread)):
        if frame.f_code is threading.Thread.join.__code__:
            thread = frame.f_locals["self"].ident or thread
            break
    return thread, _stack(frames.get(thread))


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def _activity_in(stack: list[FrameType]) -> Activity:
    """Goes by who has called Python's and torch's own functions. NCCL spins while it connects, too."""
    for frame in stack:
        module = str(frame.f_globals.get("__name__"))
        if module.rpartition(".")[0] in _COLLECTIVES:
            return Activity.WAITING
        library = module.partition(".")[0]
        if library != "torch" and library not in sys.stdlib_module_names:
            return Activity.IN_HYDRASPEED if library == "hydraspeed" else Activity.IN_USER_CODE
    return Activity.IN_USER_CODE
