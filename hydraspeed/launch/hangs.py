"""Tells a hang from slow work, and finds the rank that the others wait for."""

import ctypes
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from hydraspeed.launch.heartbeat import Activity, Heartbeat, HeartbeatState
from hydraspeed.launch.job import log_path
from hydraspeed.launch.node import Node
from hydraspeed.launch.outcome import Outcome, first_cause
from hydraspeed.launch.signals import DUMP_STACKS
from hydraspeed.launch.stacks import describe_line, stack_of

_POLL_S = 0.5
# The threads of an idle rank take about 1% of a core.
_BUSY_SHARE = 0.06
# Once a stop has been asked for, ranks that do nothing at all get only this long.
_IDLE_WHEN_STOPPING_S = 20.0
_DUMP_S = 0.7


class _Use(NamedTuple):
    cpu_s: float = 0.0
    io_bytes: int = 0
    memory: int = 0


class HangWatch:
    """Progress on any node counts for all, since the others may be waiting for it."""

    def __init__(self, heartbeats: Sequence[Heartbeat], node: Node, attempt: str, timeout_s: float) -> None:
        self._heartbeats = heartbeats
        self._node = node
        self._counter = f"{attempt}/progress"
        self._timeout_s = self.allowed_s = timeout_s
        self._beats = self._progress = 0
        self._use: dict[int, _Use] = {}
        self._polled_at = time.monotonic()
        self._quiet_s = self._stopping_s = 0.0

    def has_run_out(self, processes: Mapping[int, psutil.Process], stopping: bool) -> bool:
        """`processes` are the live ranks', by local rank."""
        now = time.monotonic()
        if now < self._polled_at + _POLL_S:
            return False
        # Time in which the whole job was suspended is no hang.
        elapsed = min(now - self._polled_at, 4 * _POLL_S)
        self._stopping_s += elapsed * stopping
        beats = sum(heartbeat.signs.beats for heartbeat in self._heartbeats)
        at_work = [
            self._is_making_progress(self._heartbeats[rank], each, stopping)
            for rank, each in processes.items()
        ]
        alive = beats != self._beats or (any(at_work) and self._stopping_s < self._timeout_s)
        progress = self._node.count_up(self._counter, int(alive))
        self._quiet_s = self._quiet_s + elapsed if progress == self._progress else 0.0
        self._beats, self._progress, self._polled_at = beats, progress, now
        self.allowed_s = max(heartbeat.signs.allowed_s or self._timeout_s for heartbeat in self._heartbeats)
        if stopping:
            self.allowed_s = min(self.allowed_s, _IDLE_WHEN_STOPPING_S)
        return self._quiet_s > self.allowed_s

    def _is_making_progress(self, heartbeat: Heartbeat, process: psutil.Process, stopping: bool) -> bool:
        signs, now = heartbeat.signs, time.monotonic()
        if now < signs.excused_until:
            return True
        if not (heartbeat.is_lenient or stopping):
            return False
        # Without a fresh sample, something holds Python's lock, which no collective does.
        is_locked = signs.sampled_at < self._polled_at
        cpu_s, moves_data = 0.0, False
        for pid, use in _use_of_tree(process).items():
            before, self._use[pid] = self._use.get(pid, _Use()), use
            moves_data |= use.io_bytes > before.io_bytes
            # The device cannot be asked then. Unlike a wait for it, work takes or frees memory.
            may_spin = is_locked and signs.has_accelerator and pid == process.pid
            if not may_spin or use.memory != before.memory:
                cpu_s += use.cpu_s - before.cpu_s
        if not is_locked and signs.worked_at < self._polled_at:
            return False
        busy = moves_data or cpu_s > _BUSY_SHARE * (now - self._polled_at)
        return busy or (stopping and _waits_for_the_disk(process))


def _use_of_tree(process: psutil.Process) -> dict[int, _Use]:
    """A rank's work may be done by its children: loaders, tokenizers, compilers. W&B's are busy regardless."""
    found = {}
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                if not each.name().startswith("wandb"):
                    found[each.pid] = _Use(sum(each.cpu_times()[:4]), _io_bytes(each), each.memory_info().rss)
    return found


def _io_bytes(process: psutil.Process) -> int:
    with suppress(AttributeError, psutil.AccessDenied):  # Not every system counts them.
        counters = process.io_counters()
        # Not `write_bytes`, which the heartbeat's own page raises each time that the kernel has flushed it.
        return int(counters.read_chars + counters.write_chars + counters.read_bytes)
    return 0


def _waits_for_the_disk(process: psutil.Process) -> bool:
    """A checkpoint's fsync can take long, and moves no counter meanwhile."""
    with suppress(psutil.Error):
        return any(psutil.Process(each.id).status() == psutil.STATUS_DISK_SLEEP for each in process.threads())
    return False


def diagnose(ranks: Mapping[int, tuple[Heartbeat, psutil.Process]], folder: Path, waited_s: float) -> Outcome:
    """Names the one of these ranks that is furthest behind. Every thread's stack goes to its rank's log."""
    suspended, offsets = set(), dict.fromkeys(ranks, 0)
    # As they are now, before a suspended rank moves on.
    places = {
        rank: HeartbeatState.from_buffer_copy(heartbeat.signs) for rank, (heartbeat, _) in ranks.items()
    }
    began = time.monotonic()
    for rank, (_, process) in ranks.items():
        with suppress(OSError):
            offsets[rank] = log_path(folder, rank).stat().st_size
        with suppress(psutil.Error):
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                suspended.add(rank)
            _signal_main_thread(process, DUMP_STACKS)
    for rank in suspended:
        with suppress(psutil.Error):  # It takes the signal that is pending before it moves.
            ranks[rank][1].send_signal(signal.SIGCONT)
    time.sleep(_DUMP_S)
    outcomes = [Outcome("lost", "Ended, because another rank had hung")]
    for rank, signs in places.items():
        stack = stack_of(signs.thread, _log_from(log_path(folder, rank), offsets[rank]))
        is_locked = ranks[rank][0].signs.sampled_at < began
        activity = Activity.IN_USER_CODE if is_locked else signs.activity
        state = "was suspended, as by SIGSTOP," if rank in suspended else "is"
        message = (
            f"The ranks hung, with no progress for {waited_s:g} s: rank {rank} on {socket.gethostname()} is "
            f"behind. It {state} {signs.doing.decode() or 'starting'}"
            + ("" if signs.step else ", before step 1")
            + (f", at {describe_line(stack)}" if stack else "")
        )
        order = [rank not in suspended, int(activity), signs.step, signs.beats, rank]
        outcomes.append(Outcome("hung", message, rank, precedence=order))
    return first_cause(outcomes)


def _signal_main_thread(process: psutil.Process, number: int) -> None:
    """Of a suspended process, any thread may wake first and take a plain signal, while the main one moves on."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # Linux, from glibc 2.30.
    if tgkill and process.is_running():
        tgkill(process.pid, process.pid, number)
    else:
        process.send_signal(number)


def _log_from(log: Path, offset: int) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(offset)
        return file.read(1 << 20).decode(errors="replace")
    return ""
