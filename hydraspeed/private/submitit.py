"""What submitit does not export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError as FailedJobError


class _ExecutorWithoutSlurm(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1


def sbatch_text(folder: Path, parameters: Mapping[str, Any]) -> str:
    """The script that an executor with these parameters would submit. SLURM need not be installed."""
    executor = _ExecutorWithoutSlurm(folder)
    executor.update_parameters(**parameters)
    return executor._make_submission_file_text(executor._submitit_command_str, uid="")
