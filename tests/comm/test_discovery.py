"""Scripts under srun and mpirun. tests/launch has them under a real srun."""

import os
import shutil
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

import hydraspeed
from hydraspeed.comm.discovery import adopt_place
from hydraspeed.errors import ConfigError
from tests.commands import Process

SCRIPT = Path(__file__).with_name("joining_script.py")
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "11"}
STEP |= {"SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def assert_joined(output, size, per_node):
    found = sorted(line for line in output.splitlines() if line.startswith("joined"))
    # One step of SGD on the mean of the ranks' numbers.
    expected = [f"joined {rank} {size} {rank % per_node} {-(size - 1) / 2}" for rank in range(size)]
    assert found == expected, output


def adopted(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        adopt_place(None, needs_address=True)
        return dict(os.environ)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, "9 11 1 3"),
        (STEP | {"WORLD_SIZE": "11"}, "9 11 1 3"),
        (STEP | {"PMI_RANK": "9", "PMI_SIZE": "11"}, "9 11 1 3"),
        (STEP | MPICH, "1 2 0 1"),
        (STEP | {"RANK": "5", "WORLD_SIZE": "88"}, "5 88 - -"),
        (STEP | {"WORLD_SIZE": "1"}, "- 1 - -"),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "- - - -"),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, "- - - -"),
    ],
    ids=["srun", "size given", "srun's PMI", "mpirun inside", "torchrun inside", "alone", "batch", "salloc"],
)
def test_the_place_comes_from_the_innermost_launcher(variables, expected):
    found = adopted(variables | {"MASTER_ADDR": "127.0.0.1"})
    assert " ".join(found.get(name, "-") for name in NAMES) == expected


def test_each_step_meets_on_its_first_node_at_a_port_of_its_own():
    step = STEP | {"SLURM_STEP_NODELIST": "127.0.0.[3-4,9],127.0.1.1"}
    first, second = adopted(step), adopted(step | {"SLURM_STEP_ID": "1"})
    assert first["MASTER_ADDR"] == "127.0.0.3"
    assert first["MASTER_PORT"] != second["MASTER_PORT"]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (MPICH, "MASTER_ADDR"),
        (STEP | {"WORLD_SIZE": "88"}, "srun has started 11 tasks"),
        (MPICH | {"PMI_RANK": "0", "MPI_LOCALNRANKS": "2"}, "did not find each other"),
    ],
)
def test_tasks_that_cannot_meet_are_refused(variables, cause):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("torch.distributed.is_initialized", return_value=False),
        pytest.raises(ConfigError, match=cause),
    ):
        hydraspeed.init_distributed(timeout=timedelta(seconds=0.3))


@pytest.mark.slow
@pytest.mark.parametrize("launches", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "mpirun",
    [
        pytest.param("mpirun.mpich", marks=pytest.mark.full),
        "mpirun.openmpi --allow-run-as-root --oversubscribe",
    ],
)
def test_launches_at_once_each_join_their_own_tasks(mpirun, launches):
    if not shutil.which(mpirun.split()[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {mpirun.split()[0]}")
    with ExitStack() as stack:
        program = [*mpirun.split(), "-n", "2", sys.executable]
        for launch in [stack.enter_context(Process(SCRIPT, program=program)) for _ in range(launches)]:
            assert_joined(launch.finish().ok().output, 2, per_node=2)
