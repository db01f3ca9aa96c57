"""On a real two-node SLURM, which these tests start on the loopback interface."""

import os
import re
import shutil
import signal

import pytest

import hydraspeed
from tests import manual
from tests.commands import (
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
from tests.covering import in_full
from tests.experiments import Classifier, oracle
from tests.launch.clusters import ONE_NODE, RUN, TWO_NODES, job_id, slurm, slurm_cluster, state
from tests.launch.failing import FAILURES, assert_ends_with_the_error
from tests.tracking.wandb_files import wandb_runs
from tests.train.test_experiment import assert_predictions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

LONG = [*RUN, "trainer.steps=120", "task.seconds=[0.03,0,0]"]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster():
        yield


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    on(ranks(2), *LONG, "task.seconds=null", f"output_dir={folder}").ok()
    return folder


def release(folder):
    """SLURM holds a requeued job back for a while. In the same second, it would fail for a revoked credential."""
    wait_for(lambda: state(folder) == "PENDING")
    slurm("scontrol", "update", f"jobid={job_id(folder)}", "starttime=now+2")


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


@pytest.mark.full
def test_fit_and_eval_run_over_both_nodes(tmp_path):
    class OnlyHere(Classifier):
        pass

    words = ["optim=sgd", "schedule=constant", "batch.size=10", "trainer.steps=3", f"output_dir={tmp_path}"]
    assert hydraspeed.fit([*words, *TWO_NODES], OnlyHere())["world_size"] == 2
    assert "SLURM job" in run("eval", tmp_path, "--split", "test", "zero.stage=3", *TWO_NODES).ok().output
    assert_predictions(tmp_path, "test", oracle(Classifier(), 3)[-1], "test")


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


def test_the_time_limit_saves_and_requeues(tmp_path, unbroken):
    words = [*LONG, *TWO_NODES, "checkpoint.every=null", "wandb.mode=offline"]
    with Process(*words, f"output_dir={tmp_path}") as command:
        wait_for(lambda: len(metrics(tmp_path)) > 5)
        slurm("scancel", "--signal=USR2", job_id(tmp_path))
        release(tmp_path)
        outcome = command.finish().ok()
    assert [row["step"] for run in wandb_runs(tmp_path) for row in run.history] == list(range(1, 121))
    assert "Resuming after step" in outcome.output
    assert outcome.output.count("is queued") == 1
    assert_same_run(tmp_path, unbroken)


@pytest.mark.full
def test_a_slow_save_brings_the_stop_forward_and_the_requeue_does_not_wait_for_wandb(tmp_path, unbroken):
    """SLURM's own signal would come after 58 minutes."""
    slow = [
        "task._target_=tests.launch.slow_endings.SlowEndings",
        "wandb.mode=offline",
        "checkpoint.every=10",
    ]
    with Process(*LONG, *TWO_NODES, *slow, f"output_dir={tmp_path}") as command:
        wait_for(lambda: metrics(tmp_path))
        release(tmp_path)
        stopped = summary(tmp_path)
        assert stopped["status"] == "stopped" and 10 < stopped["steps"] < 120
        assert (tmp_path / "checkpoints" / "latest").read_text() == f"step-{stopped['steps']:08d}"
        output = command.finish().ok().output
    assert f"Resuming after step {stopped['steps']}" in output
    assert "W&B has not finished" not in output
    assert output.count("is queued") == 1
    assert_same_run(tmp_path, unbroken)


_IN_CI = [("losses", 1), ("losses", 12)]


@pytest.mark.parametrize(
    ("method", "call"), [*_IN_CI, *in_full(*(each for each in FAILURES if each not in _IN_CI))]
)
def test_a_failing_rank_fails_the_job(tmp_path, method, call):
    assert_ends_with_the_error(tmp_path, *TWO_NODES, method=method, call=call, rank=1)
    assert method == "predict" or state(tmp_path) == "FAILED"


@pytest.mark.full
def test_a_job_killed_for_memory_says_so_and_offers_a_smaller_mbs(tmp_path):
    fault = ["task.fault=hog", "+task.when={rank:1,pass:3}", "launch.mem_gb=1.5"]
    outcome = here(*RUN, *TWO_NODES, *fault, f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert "exceeding its memory" in outcome.output
    assert "batch.mbs=2" in outcome.printed_command()
    assert summary(tmp_path)["status"] == "failed"


@pytest.mark.full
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


@pytest.mark.full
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
        assert "keeps running" in here(*words).ok().output
        assert state(tmp_path) == "PENDING"
        slurm("scancel", job_id(tmp_path))


def test_a_multirun_is_one_array_that_keeps_its_limit_and_survives_a_failure(tmp_path):
    words = [*RUN, *ONE_NODE, "trainer.steps=2", "launch.max_jobs=1", "-m", "task.fault=raise,null"]
    with Process(*words, "launch.env.HF_TOKEN=hush-one", f"output_dir={tmp_path}") as command:
        wait_for(lambda: command.rank(0))
        assert [state(tmp_path / name) for name in "01"] == ["RUNNING", "PENDING"]
        assert command.finish().status == 1
    assert job_id(tmp_path / "1") == job_id(tmp_path / "0").replace("_0", "_1")
    assert [summary(tmp_path / name)["status"] for name in "01"] == ["failed", "done"]
    assert not [path for path, content in snapshot(tmp_path).items() if b"hush-" in content]


def test_each_rung_of_a_search_is_one_array(tmp_path):
    words = [*RUN, *ONE_NODE, "trainer.steps=6", "search=halving", f"output_dir={tmp_path}"]
    assert "has to wait" in here(*words, "optim.lr=0,1", "launch.wait=false").output
    output = run(*words, "optim.lr=1e-5,1e-2").ok().output
    first, second, winner = re.findall(r"SLURM job (\S+) is queued", output)
    assert (second, winner.partition("_")[0] in first) == (first.replace("_0", "_1"), False)
    assert [summary(tmp_path / name)["steps"] for name in "01"] == [3, 6]
    assert summary(tmp_path)["best"]["folder"] == "1"


@pytest.mark.full
def test_ctrl_c_has_a_multiruns_running_jobs_save_and_cancels_the_rest(tmp_path):
    words = [*LONG, *ONE_NODE, "trainer.steps=9999", "checkpoint.every=null", "launch.max_jobs=2"]
    with Process(
        *words, "-m", "launch.time_min=30,40", "seed=range(20)", f"output_dir={tmp_path}"
    ) as command:
        wait_for(lambda: metrics(tmp_path / "0") and metrics(tmp_path / "20"))
        assert slurm("squeue", "-h", "-t", "RUNNING", "-o", "%l").split() in (
            ["30:00", "40:00"],
            ["40:00", "30:00"],
        )
        assert len(set(slurm("squeue", "-h", "-o", "%F").split())) == 2
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish().status == 130
    assert not slurm("squeue", "-h")
    for name in ("0", "20"):
        assert summary(tmp_path / name)["status"] == "stopped"
        assert (tmp_path / name / "checkpoints" / "latest").exists()


def test_more_arrays_than_places_take_turns(tmp_path):
    words = [*RUN, *ONE_NODE, "launch.wait=false", "launch.sbatch.hold=true", "launch.max_jobs=2"]
    here(*words, "-m", "launch.time_min=10,20,30", "seed=0,1", f"output_dir={tmp_path}").ok()
    rows = sorted(line.split() for line in slurm("squeue", "-h", "-o", "%F %K %E").splitlines())
    slurm("scancel", *(row[0] for row in rows))
    assert [row[1] for row in rows] == ["0-1%1"] * 3
    assert [rows[0][0] in row[2] for row in rows] == [False, False, True]


def test_no_job_of_a_multirun_starts_if_slurm_refuses_one(tmp_path):
    outcome = here(*RUN, *ONE_NODE, "-m", "launch.partition=debug,nowhere", f"output_dir={tmp_path}")
    assert outcome.status == 2
    assert state(tmp_path / "0") == "CANCELLED"
    assert not list(tmp_path.glob("logs/slurm/*_log.*"))


@pytest.mark.full
def test_the_shell_of_another_allocation_is_as_good_as_a_clean_one(tmp_path):
    inherited = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "100", "SLURM_CPU_BIND": "mask_cpu:0xF000"}
    inherited |= {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "5", "SRUN_CPUS_PER_TASK": "64"}
    profile = {"SQUEUE_PARTITION": "other", "SQUEUE_USERS": "nobody", "SBATCH_PARTITION": "nowhere"}
    words = [*RUN, *ONE_NODE, "trainer.steps=2", "launch.partition=debug", f"output_dir={tmp_path}"]
    output = run(*words, env=inherited | profile | {"SBATCH_NETWORK": "kept"}).ok().output
    assert output.count("is queued") == 1
    assert "RUNNING" in output
    assert "Network=kept" in slurm("scontrol", "show", "job", job_id(tmp_path))


@pytest.mark.full
def test_a_job_that_squeue_misses_for_a_moment_has_not_ended(tmp_path):
    """As happens while SLURM signals or requeues it."""
    squeue = tmp_path / "squeue"
    squeue.write_text(
        f'#!/bin/sh\nmkdir {tmp_path}/asked 2>/dev/null || exec {shutil.which("squeue")} "$@"\n'
    )
    squeue.chmod(0o755)
    words = [*RUN, *ONE_NODE, "trainer.steps=2", f"output_dir={tmp_path}/run"]
    assert "Waiting" not in run(*words, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).ok().output
    assert (tmp_path / "asked").exists()


@pytest.mark.parametrize("gpus", ["launch.gpus_per_node=h100:2", "launch.sbatch.gres=gpu:h100:2"])
def test_typed_gpus_are_granted_with_their_share_of_the_cores(tmp_path, gpus):
    here(
        *RUN, "launch=slurm", gpus, "launch.wait=false", "launch.sbatch.hold=true", f"output_dir={tmp_path}"
    ).ok()
    job = slurm("scontrol", "show", "job", job_id(tmp_path))
    slurm("scancel", job_id(tmp_path))
    assert re.search(r"TresPerNode=(gres.)*gpu:h100:2\b", job), job
    assert "CPUs/Task=4" in job


@pytest.mark.full
def test_a_rank_that_cannot_see_its_gpu_fails(tmp_path):
    outcome = here(
        *RUN,
        "launch=slurm",
        "launch.sbatch.gres=gpu:1",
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


@pytest.mark.full
def test_preemption_saves_and_requeues_and_secrets_reach_the_job_and_no_file(tmp_path, unbroken):
    folder, seen = tmp_path / "run", tmp_path / "seen"
    setup = f"launch.setup=['export DB_PASSWORD=hush-two','printenv DB_PASSWORD >> {seen}','echo whisper']"
    secrets = ["launch.env.HF_TOKEN=hush-one", "launch.env.ANYTHING=whisper", setup, "wandb.mode=offline"]
    with Process(*LONG, *TWO_NODES, *secrets, "checkpoint.every=null", f"output_dir={folder}") as command:
        wait_for(lambda: len(metrics(folder)) > 5)
        slurm("scontrol", "requeue", job_id(folder))
        release(folder)
        wait_for(lambda: command.offspring(HF_TOKEN="hush-one"))
        output = command.finish().ok().output
    assert "Resuming after step" in output and output.count("is queued") == 1
    assert "hush" not in output
    assert seen.read_text().split() == ["hush-two"] * 2
    assert not [path for path, content in snapshot(folder).items() if b"hush-" in content]
    private = [path for path, content in snapshot(folder).items() if b"whisper" in content]
    assert private and not [path for path in private if path.stat().st_mode & 0o077]
    assert_same_run(folder, unbroken)


def test_the_manuals_command_on_the_nodes_that_there_are(tmp_path, manuals_lines):
    words = max(map(manual.arguments, manuals_lines), key=len)
    smaller = ["launch.ranks_per_node=1", "launch.gpus_per_node=0", "launch.mem_gb=2", "trainer.steps=2"]
    here(*words, *smaller, "trainer.eval_samples=2", f"output_dir={tmp_path}").ok()
    assert summary(tmp_path)["world_size"] == 2
