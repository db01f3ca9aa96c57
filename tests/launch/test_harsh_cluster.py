"""Two real hosts, whose names mislead and whose shared folder is late."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.comm.test_discovery import SCRIPT, assert_joined
from tests.commands import Process, assert_same_run, metrics, on, summary, wait_for
from tests.launch.clusters import RUN, TWO_NODES, harsh_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with harsh_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def from_the_login_node(cluster, name, *words):
    program = [*cluster.on("login"), sys.executable, "-m", "hydraspeed"]
    return Process(*RUN, *TWO_NODES, *words, f"output_dir={cluster.shared / name}", program=program)


@pytest.mark.full
def test_a_finished_job_is_done_though_its_files_show_late(cluster):
    cluster.delay(8)
    with from_the_login_node(cluster, "late", "trainer.steps=3") as command:
        output = command.finish().ok().output
    assert output.count("is queued") == 1
    for expected in ("across 2 nodes", "Waiting for its files", "Done: 3 steps"):
        assert expected in output
    assert summary(cluster.server / "late")["status"] == "done"


# A rank is started again on the same nodes. A node's supervisor takes the whole job with it.
BLOWS = {
    "rank": (lambda command: [command.rank(1)], signal.SIGKILL, "Rank 1 failed: killed by SIGKILL"),
    "suspended": (
        lambda command: [command.rank(1)],
        signal.SIGSTOP,
        "rank 1 on beta is behind. It was suspended",
    ),
    "second node": (lambda command: command.offspring(SLURM_PROCID="1"), signal.SIGKILL, ""),
    "first node": (lambda command: command.offspring(SLURM_PROCID="0"), signal.SIGKILL, ""),
}


@pytest.mark.parametrize("blows", [["first node"], pytest.param([*BLOWS], marks=pytest.mark.full)], ids=len)
def test_a_run_that_is_killed_on_either_host_ends_as_an_unbroken_one(cluster, ranks, tmp_path, blows):
    words = [f"trainer.steps={60 * len(blows)}", "checkpoint.every=7", "zero.stage=2", "comm=fp16"]
    on(ranks(2), *RUN, *words, "checkpoint.every=null", f"output_dir={tmp_path}").ok()
    cluster.delay(2)
    folder = cluster.server / tmp_path.name
    words += ["task.seconds=[0.03,0,0]", "launch.max_restarts=4", "launch.timeout_s=8"]
    with from_the_login_node(cluster, folder.name, *words) as command:
        for victims, number, _ in map(BLOWS.get, blows):
            reached = len(metrics(folder))
            wait_for(lambda reached=reached: len(metrics(folder)) > reached + 20)
            for process in victims(command):
                # One victim's death may take the next with it.
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "python" in process.exe():
                        process.send_signal(number)
        output = command.finish().ok().output
    assert all(said in output for said in ["across 2 nodes", *(BLOWS[blow][2] for blow in blows)]), output
    assert output.count("is queued") == 1 + sum("node" in blow for blow in blows)
    assert "damaged" not in output
    assert_same_run(folder, tmp_path)


@pytest.mark.full
def test_a_script_under_plain_srun_joins_one_group_across_the_hosts(cluster):
    srun = [*cluster.on("login"), "srun", "--nodes=2", "--ntasks-per-node=2", sys.executable]
    with Process(SCRIPT, program=srun) as script:
        assert_joined(script.finish().ok().output, 4, per_node=2)


@pytest.mark.full
def test_hybrid_sharding_sends_at_most_a_quarter_between_the_hosts(cluster, record_property):
    srun = [*cluster.on("login"), "srun", "--nodes=2", "--ntasks-per-node=2", sys.executable]
    with Process(Path(__file__).with_name("bytes_between_hosts.py"), program=srun) as script:
        output = script.finish().ok().output
    full, hybrid = (sum(map(int, re.findall(rf"groups of {size}: (\d+)", output))) for size in (4, 2))
    record_property("bytes", (full, hybrid))
    assert 0 < hybrid <= full / 4
