"""Stops a run early enough to save before its job ends. SLURM's signal is fixed before any save is measured."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from hydraspeed.config.launch import LaunchSettings, SlurmSettings
from hydraspeed.errors import ConfigError
from hydraspeed.files import read_json, write_json
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.signals import TIME_LIMIT
from hydraspeed.launch.slurm.commands import seconds_left
from hydraspeed.launch.slurm.queue import slurm_folder

# The one in the background, the last one, and as much again for a file system that others use too.
_SAVES = 3
# The one that was just let through, and the one in which the ranks agree to stop.
_STEPS = 2
_REQUEUE_S = 20.0
# Until a save has been measured: NFS on a link of 1 Gbit/s.
_SLOW_DISK_BYTES_PER_S = 100e6
_ASK_AGAIN_S = 300.0


class TimeLimit:
    """Only rank 0's acts, as any rank can ask for a stop."""

    def __init__(self, launch: LaunchSettings, folder: Path, rank: Rank, checkpoint_bytes: int) -> None:
        self._rank = rank
        self._file = slurm_folder(folder) / "durations.json"
        # The longest step and save: of this job, and of the one before it.
        self._longest: dict[str, float] = {}
        self._earlier: dict[str, float] = {}
        self._steps, self._step_began = 0, 0.0
        self._job_id = None
        self._limit_s = self._ends_at = math.inf
        self._ask_at = 0.0
        if isinstance(launch, SlurmSettings) and launch.signal_delay_s is None and rank.world.rank == 0:
            self._job_id, self._limit_s = os.environ.get("SLURM_JOB_ID"), 60 * launch.time_min
            with suppress(OSError, ConfigError):
                self._earlier = read_json(self._file)
        self._guess_s = min(checkpoint_bytes / _SLOW_DISK_BYTES_PER_S, self._limit_s / 2)

    def before_step(self) -> None:
        """A step lasts from one call to the next, so its validation is part of it."""
        if self._job_id is None or self._rank.stop.signal:
            return
        now = time.monotonic()
        if self._steps > 1:  # The first may have compiled.
            self._measured("step_s", now - self._step_began)
        self._steps, self._step_began = self._steps + 1, now
        measured_s = _STEPS * self._seconds("step_s") + _SAVES * self._seconds("save_s")
        lead_s = measured_s + _REQUEUE_S + (0 if self._seconds("save_s") else self._guess_s)
        # Also just before a stop, since the job may have been given more time.
        if now >= self._ask_at or now + lead_s >= self._ends_at:
            self._ask_slurm(self._job_id)
        if now + lead_s >= self._ends_at:
            self._rank.stop.signal = self._rank.stop.signal or TIME_LIMIT
            self._rank.events.note(
                f"The job has {self._ends_at - now:.0f} s left, so the run saves and stops."
            )
            if measured_s > self._limit_s / 2:
                self._rank.events.warn(
                    "Over half of each job is set aside for saving. Raise launch.time_min."
                )

    def record_save(self, seconds: float) -> None:
        if self._job_id is not None:
            self._measured("save_s", seconds)
            with suppress(OSError):
                write_json(self._file, self._earlier | self._longest)

    def _measured(self, name: str, seconds: float) -> None:
        self._longest[name] = max(seconds, self._longest.get(name, 0.0))

    def _seconds(self, name: str) -> float:
        return max(self._longest.get(name, 0.0), self._earlier.get(name, 0.0))

    def _ask_slurm(self, job_id: str) -> None:
        now = time.monotonic()
        if (left := seconds_left(job_id)) is not None:
            self._ends_at, self._ask_at = now + left, math.inf
            return
        if not self._ask_at:
            self._rank.events.warn(
                "squeue does not say when this job ends. Until it does, the run saves only at SLURM's signal, "
                "which launch.signal_delay_s brings forward."
            )
        self._ask_at = time.monotonic() + _ASK_AGAIN_S
