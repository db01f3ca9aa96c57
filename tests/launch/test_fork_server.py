"""A forked rank is as good as a new process, and the command imports torch once."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
import torch

from hydraspeed.launch import rank_main
from tests.commands import COLD, TOY, Process, metrics, run, summary, wait_for
from tests.launch.test_hangs import customized
from tests.toy import Toy

RUN = [*TOY, "batch.size=4", "trainer.steps=1"]
TASKS_BUILT = []


class Witness(Toy):
    """Writes down what its process is like, and then spoils that for any job that came to share it."""

    def __init__(self, notes, **arguments):
        super().__init__(**arguments)
        if "RANK" not in os.environ:
            return
        found = {
            "environment": dict(os.environ),
            "pid": os.getpid(),
            "parent": os.getppid(),
            "built_before": len(TASKS_BUILT),
            "threads": [
                torch.get_num_threads(),
                *(pool["num_threads"] for pool in threadpoolctl.threadpool_info()),
            ],
            "argv": sys.argv,
        }
        with Path(notes, f"{os.getpid()}.json").open("x") as file:
            json.dump(found, file)
        TASKS_BUILT.append(self)
        os.environ["SPOILT"] = "yes"


def witnessed(folder, *words, **options):
    task = [f"task._target_={__name__}.Witness", f"+task.notes={folder}"]
    run(*RUN, *task, *words, f"output_dir={folder}/run", **options).ok()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"), key=os.path.getmtime)]


def test_the_jobs_of_a_multirun_share_a_server_and_nothing_else(tmp_path):
    ranks = witnessed(tmp_path, "-m", "seed=1,2", "wandb.notes=hush")
    assert len({rank["pid"] for rank in ranks}) == 4
    assert len({rank["parent"] for rank in ranks}) == 1
    assert sorted(rank["environment"]["LOCAL_RANK"] for rank in ranks) == ["0", "0", "1", "1"]
    for rank in ranks:
        assert (rank["built_before"], rank["environment"].get("SPOILT")) == (0, None)
        assert set(rank["threads"]) == {max(1, len(os.sched_getaffinity(0)) // 2)}
        assert "hush" not in str(rank["argv"])


def test_ranks_draw_their_own_numbers_until_they_are_seeded(ranks):
    """As the module of a task that `fit` was given may, when it is imported."""

    def draws():
        np.random.seed(0), torch.manual_seed(0)
        with mock.patch.object(Path, "write_text"), mock.patch.object(sys, "argv"):
            rank_main._reset_after_fork(Path.cwd(), {"RANK": os.environ["RANK"]})
        return np.random.random(), torch.rand(()).item()

    assert len({number for pair in ranks(2).run(draws) for number in pair}) == 4


@pytest.mark.slow
def test_variables_that_libraries_read_as_they_load_are_each_jobs_own(tmp_path):
    ranks = witnessed(tmp_path, "launch.ranks_per_node=1", "-m", "launch.env.OMP_NUM_THREADS=2,1")
    assert [rank["threads"][0] for rank in ranks] == [min(2, os.cpu_count()), 1]


AUDIT = """
import os, sys

command, forked = os.getpid(), []
os.register_at_fork(after_in_parent=lambda: forked.append(True))

def note(event, arguments):
    if event == "import" and arguments[0] == "torch._tensor":
        print("imports torch", file=open(os.environ["AUDIT"], "a"))
    if event == "import" and arguments[0] == "torch.cuda._utils":
        def asked(*_):
            if "RANK" not in os.environ and not (forked and os.getpid() == command):
                print("starts CUDA", file=open(os.environ["AUDIT"], "a"))
            return 0
        # As in a build for CUDA, where these leave a process whose children cannot use it.
        for name in ("_cuda_getDeviceCount", "_cuda_init", "_cuda_getCurrentRawStream"):
            setattr(sys.modules["torch._C"], name, asked)

sys.addaudithook(note)
"""


@pytest.mark.slow
def test_a_command_imports_torch_once_and_its_server_never_starts_cuda(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    variables = {"AUDIT": str(tmp_path / "audit"), "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    fault = ["task.fault=SIGKILL", f"+task.when={{rank:1,once:{tmp_path}/once}}"]
    words = [*RUN, *fault, "wandb.mode=offline", "-m", "seed=1,2", f"output_dir={tmp_path}/run"]
    assert "Restarting" in run(*words, program=COLD, env=variables).ok().output
    assert (tmp_path / "audit").read_text().splitlines() == ["imports torch"]


@pytest.mark.slow
def test_a_server_that_is_killed_is_replaced_and_the_run_goes_on(tmp_path):
    words = [*RUN, "trainer.steps=40", "trainer.log_every=1", "checkpoint.every=5", "task.seconds=[0.05,0,0]"]
    with Process(*words, f"output_dir={tmp_path}") as command:
        wait_for(lambda: metrics(tmp_path))
        command.rank(0).parent().kill()
        assert "Restarting" in command.finish().ok().output
    assert summary(tmp_path)["steps"] == 40


def test_an_import_that_fails_in_the_server_is_shown(tmp_path):
    outcome = run(
        *RUN, customized(tmp_path, "import sys; sys.modules['torch'] = None"), f"output_dir={tmp_path}/run"
    )
    assert outcome.status == 1
    assert "could not be started" in outcome.output and "ModuleNotFoundError" in outcome.output
    assert summary(tmp_path / "run")["status"] == "failed"
