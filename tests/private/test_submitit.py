"""What a new release of submitit could change without notice."""

import os

import pytest
import submitit

from hydraspeed.private.submitit import FailedJobError, sbatch_text


def test_the_script_is_the_one_that_sbatch_gets_and_a_refusal_has_its_type(tmp_path, monkeypatch):
    parameters = {"time": 7, "nodes": 3, "setup": ["module load cuda"]}
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        text = sbatch_text(tmp_path / "logs", parameters)
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\ncp "$1" {tmp_path}/got\necho no such partition >&2\nexit 1\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    executor = submitit.SlurmExecutor(tmp_path / "logs")
    executor.update_parameters(**parameters)
    with pytest.raises(FailedJobError, match="no such partition"):
        executor.submit(print)
    assert (tmp_path / "got").read_text() == text
