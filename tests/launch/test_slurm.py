"""On a real two-node SLURM, which these tests start on the loopback interface."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import manual
from tests.commands import (
    TOY,
    Process,
    assert_same_run,
    here,
    metrics,
    on,
    run,
    snapshot,
    summary,
    trials,
    wait_for,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.usefixtures("cluster")]

RUN = [*TOY, "task.dropout=0.2", "trainer.log_every=1", "checkpoint.every=50", "batch.size=8"]
TWO_NODES = ["launch=slurm", "launch.nodes=2", "launch.gpus_per_node=0", "launch.mem_gb=2"]
LONG = [*RUN, "trainer.steps=200", "task.seconds=[0.03,0,0]"]


@pytest.fixture(scope="module")
def cluster():
    search = f"{os.environ['PATH']}:/usr/sbin"
    missing = [
        name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name, path=search)
    ]
    if missing:
        # CI installs them, so there a skip would hide a broken install.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs SLURM: {', '.join(missing)} not found")
    script = Path(__file__).with_name("local-slurm")
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        subprocess.run([script, "start", folder], check=True, stdout=subprocess.DEVNULL, timeout=60)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield
        subprocess.run([script, "stop", folder], check=True, timeout=90)


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    on(ranks(2), *LONG, "task.seconds=null", f"output_dir={folder}").ok()
    return folder


def slurm(*command):
    return subprocess.check_output(command, text=True, timeout=30).strip()


def job_id(folder):
    return re.search(r"\d+", (folder / "logs" / "slurm" / "job.json").read_text())[0]


def state(folder):
    return slurm("squeue", "-h", "-t", "all", "-j", job_id(folder), "-o", "%T")


def release(folder):
    """SLURM holds a requeued job back for a while."""
    wait_for(lambda: state(folder) == "PENDING")
    slurm("scontrol", "update", f"jobid={job_id(folder)}", "starttime=now")


def test_trains_over_both_nodes_with_every_kind_of_option(ranks, tmp_path):
    folder = tmp_path / "it's a $(run), é=1"
    words = [*RUN, "trainer.steps=5", "comm=fp16"]
    options = [
        "launch.ranks_per_node=2",
        "launch.partition=debug",
        f"launch.setup=['touch {tmp_path}/set-up']",
    ]
    options.append(f"launch.sbatch.comment='a b; touch {tmp_path}/injected'")
    outcome = run(*words, *TWO_NODES, *options, "launch.mem_gb=4", f"output_dir={folder}").ok()
    for expected in (f"SLURM job {job_id(folder)}", "RUNNING", "across 2 nodes", "step 5/5"):
        assert expected in outcome.output
    assert state(folder) == "COMPLETED"
    assert (tmp_path / "set-up").exists()
    assert not (tmp_path / "injected").exists()
    assert "Comment=a b; touch" in slurm("scontrol", "show", "job", job_id(folder))
    on(ranks(4, 2), *words, f"output_dir={tmp_path}/local").ok()
    assert_same_run(folder, tmp_path / "local")


def test_a_sweep_runs_in_one_allocation_though_a_trial_kills_its_ranks(tmp_path):
    fault = [
        "task.fault=SIGKILL",
        "+task.when={rank:1,from_size:4}",
        "autotune.then_train=true",
        "trainer.steps=2",
    ]
    outcome = here(*RUN, *TWO_NODES, "autotune=grid", *fault, f"output_dir={tmp_path}").ok()
    assert [line["status"] for line in trials(tmp_path)] == ["ok", "ok", "oom"]
    assert outcome.output.count("is queued") == 1
    assert summary(tmp_path / "train")["world_size"] == 2


@pytest.mark.parametrize("interruption", [["scancel", "--signal=USR2"], ["scontrol", "requeue"]])
def test_the_time_limit_and_preemption_save_and_requeue(tmp_path, unbroken, interruption):
    with Process(*LONG, *TWO_NODES, "checkpoint.every=null", f"output_dir={tmp_path}") as command:
        wait_for(lambda: len(metrics(tmp_path)) > 5)
        slurm(*interruption, job_id(tmp_path))
        release(tmp_path)
        outcome = command.finish().ok()
    assert "Resuming after step" in outcome.output
    assert outcome.output.count("is queued") == 1
    assert_same_run(tmp_path, unbroken)


def test_a_failing_rank_fails_the_job(tmp_path):
    outcome = here(
        *RUN, *TWO_NODES, "task.fault=raise", "+task.when={rank:1,pass:3}", f"output_dir={tmp_path}"
    )
    assert outcome.status == 1
    assert "Rank 1 failed: KeyError" in outcome.output
    assert state(tmp_path) == "FAILED"


def test_a_job_killed_for_memory_says_so_and_offers_a_smaller_mbs(tmp_path):
    fault = ["task.fault=hog", "+task.when={rank:1,pass:3}", "launch.mem_gb=1.5"]
    outcome = here(*RUN, *TWO_NODES, *fault, f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "exceeding its memory" in outcome.output
    assert "batch.mbs=2" in outcome.printed_command()
    assert summary(tmp_path)["status"] == "failed"


def test_a_sweep_whose_allocation_is_killed_for_memory_queues_again(tmp_path):
    fault = ["task.fault=hog", "+task.when={rank:1,from_size:2}", "launch.mem_gb=1.5", "batch.size=4"]
    # Without the variables that tell it of the limit, the trial's own guard cannot step in first.
    blind = ["launch.env.SLURM_MEM_PER_NODE=20000"]
    outcome = here(*RUN, *TWO_NODES, "autotune=grid", *fault, *blind, f"output_dir={tmp_path}").ok()
    assert [line["status"] for line in trials(tmp_path)] == ["ok", "oom"]
    assert outcome.output.count("is queued") == 2


def test_ctrl_c_saves_and_cancels(tmp_path):
    with Process(
        *LONG, *TWO_NODES, "trainer.steps=9999", "checkpoint.every=null", f"output_dir={tmp_path}"
    ) as command:
        wait_for(lambda: len(metrics(tmp_path)) > 5)
        os.killpg(command.process.pid, signal.SIGINT)
        outcome = command.finish()
    assert outcome.status == 130
    assert state(tmp_path) == "CANCELLED"
    assert f"To resume after step {metrics(tmp_path)[-1]['step']}" in outcome.output


def test_a_lost_terminal_leaves_the_job_running_and_its_folder_taken(tmp_path, unbroken):
    words = [*LONG, *TWO_NODES, f"output_dir={tmp_path}"]
    with Process(*words) as command:
        wait_for(lambda: metrics(tmp_path))
        os.killpg(command.process.pid, signal.SIGHUP)
        command.finish()
        second = here(*words)
        wait_for(lambda: state(tmp_path) == "COMPLETED")
    assert second.status == 2
    assert f"in use by SLURM job {job_id(tmp_path)}" in second.output
    assert_same_run(tmp_path, unbroken)


def test_without_waiting_and_a_dead_job_holds_no_lock(tmp_path):
    words = [*RUN, *TWO_NODES, "launch.wait=false", "launch.sbatch.hold=true", f"output_dir={tmp_path}"]
    for _ in range(2):
        assert "goes on by itself" in here(*words).ok().output
        assert state(tmp_path) == "PENDING"
        slurm("scancel", job_id(tmp_path))


def test_a_multirun_queues_all_at_once_and_survives_a_failure(tmp_path):
    words = [*RUN, "trainer.steps=2", "launch=slurm", "launch.gpus_per_node=0", "launch.mem_gb=2"]
    with Process(*words, "-m", "task.fault=raise,null", f"output_dir={tmp_path}") as command:
        wait_for(lambda: (tmp_path / "1" / "logs" / "slurm" / "job.json").exists())
        assert not (tmp_path / "0" / "summary.json").exists()
        assert command.finish().status == 1
    assert [summary(tmp_path / name)["status"] for name in "01"] == ["failed", "done"]


def test_a_rank_that_cannot_see_its_gpu_fails(tmp_path):
    outcome = here(
        *RUN,
        "launch=slurm",
        "launch.mem_gb=2",
        "launch.env.CUDA_VISIBLE_DEVICES=''",
        f"output_dir={tmp_path}",
    )
    assert outcome.status == 1
    assert "was granted a GPU" in outcome.output


def test_slurms_reason_for_refusing_is_shown(tmp_path):
    outcome = here(*RUN, *TWO_NODES, "launch.partition=nowhere", f"output_dir={tmp_path}")
    assert outcome.status == 2
    assert "invalid partition" in outcome.output.lower()


def test_a_failing_set_up_line_is_shown(tmp_path):
    outcome = here(*RUN, *TWO_NODES, "launch.setup=['module load nothing']", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "module" in outcome.output.partition("python -m")[0]


def test_secrets_reach_the_job_and_no_file_also_after_a_requeue(tmp_path):
    folder, seen = tmp_path / "run", tmp_path / "seen"
    setup = f"launch.setup=['export DB_PASSWORD=hush-two','printenv DB_PASSWORD >> {seen}']"
    secrets = ["launch.env.HF_TOKEN=hush-one", setup, "wandb.mode=offline"]
    with Process(*LONG, *TWO_NODES, *secrets, f"output_dir={folder}") as command:
        wait_for(lambda: metrics(folder))
        slurm("scontrol", "requeue", job_id(folder))
        release(folder)
        wait_for(lambda: command.offspring(HF_TOKEN="hush-one"))
        assert "hush" not in command.finish().ok().output
    assert seen.read_text().split() == ["hush-two"] * 2
    assert not [path for path, content in snapshot(folder).items() if b"hush-" in content]


@pytest.mark.parametrize("words", manual.mentioning("launch=slurm"), ids=" ".join)
def test_the_manuals_command_on_the_nodes_that_there_are(tmp_path, words):
    smaller = ["launch.ranks_per_node=1", "launch.gpus_per_node=0", "launch.mem_gb=2", "trainer.steps=2"]
    here(*words, *smaller, "trainer.eval_samples=2", f"output_dir={tmp_path}").ok()
    assert summary(tmp_path)["world_size"] == 2
