"""The files through which a job and the login node talk, and which job a folder belongs to."""

import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from hydraspeed.disk import exists_now
from hydraspeed.files import json_file, read_json, write_json, write_whole
from hydraspeed.launch.outcome import Outcome
from hydraspeed.launch.slurm.commands import UNKNOWN, State, States, array_of, states_in

# A job's exit statuses once it has written its outcome. They reach the login node even while that file does not.
REPORTED_FAILURE, REPORTED_STOP = 90, 91
# A running job reports at least this often, set-up aside.
_QUIET_S = 300


class JobFiles:
    def __init__(self, output: Path, job_id: str) -> None:
        self._folder = slurm_folder(output)
        self._id = job_id
        self.cancel_request = self._folder / f"{job_id}_cancel"
        self.idle_count = self._folder / f"{job_id}_idle.json"
        # Released run folders have it under this name.
        self._outcome = self._folder / f"{job_id}_ending.json"

    def address(self, restart: str) -> Path:
        return self._folder / f"{self._id}_address_{restart}.json"

    def read_outcome(self) -> Outcome | None:
        fields = read_json(self._outcome)
        return Outcome(**fields) if fields else None

    def write_outcome(self, outcome: Outcome | None) -> None:
        if outcome is None:
            self._outcome.unlink(missing_ok=True)
        else:
            write_whole(self._outcome, json_file(asdict(outcome)), private=True)

    def has_started(self) -> bool:
        return exists_now(self.address("0")) or any(self._folder.glob(f"{self._id}_address_*"))


def is_final(outcome: Outcome | None) -> bool:
    """After a stop, SLURM may yet run the job again."""
    return outcome is not None and outcome.kind != "stopped"


def slurm_folder(output: Path) -> Path:
    return output / "logs" / "slurm"


def make_private(folder: Path) -> None:
    """SLURM's and submitit's files hold the settings, the set-up lines and all that those print."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder, *folder.iterdir()):
        with suppress(OSError):
            path.chmod(0o700 if path.is_dir() else 0o600)


def record_job(output: Path, job_id: str) -> None:
    write_json(slurm_folder(output) / "job.json", {"id": job_id})


def live_job(output: Path) -> str | None:
    """The job that is queued or running for this folder. SLURM's word is the lock, so a dead job holds none."""
    job_id: str | None = read_json(slurm_folder(output) / "job.json").get("id")
    if job_id is None or is_final(outcome := JobFiles(output, job_id).read_outcome()):
        return None
    state = (
        _states_lately(array_of(job_id), int(time.time())).of(job_id)
        if shutil.which("squeue")
        else State(UNKNOWN)
    )
    if state.name == UNKNOWN:
        written = max(path.stat().st_mtime for path in (output / "logs").iterdir())
        return job_id if outcome is None and time.time() - written < _QUIET_S else None
    return None if state.ended else job_id


@lru_cache(maxsize=64)
def _states_lately(array_id: str, second: int) -> States:
    """So that a multirun's thousand folders do not each ask the controller."""
    return states_in(array_id)
