"""Real launches, with ranks that really fail."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from hydraspeed.config.launch import LaunchSettings
from tests.commands import TOY, Process, assert_same_run, here, metrics, on, run, summary, wait_for
from tests.launch.test_hangs import customized, stalling
from tests.toy import Toy
from tests.tracking.wandb_files import wandb_runs

RUN = [*TOY, "task.dropout=0.2", "trainer.log_every=1", "checkpoint.every=3", "batch.size=8"]


def test_an_error_on_rank_one_is_shown_once_and_nothing_is_left(tmp_path):
    words = [*RUN, "task.fault=raise", "+task.when={rank:1,pass:5}", "data.workers=1", "wandb.mode=offline"]
    outcome = run(*words, f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert outcome.output.count("Rank 1 failed: KeyError: '<script>a typo</script>'") == 1
    assert "in strike" in outcome.output
    assert "Restarting" not in outcome.output
    assert f"{tmp_path}/logs/rank-1.log" in outcome.output
    assert f"output_dir={tmp_path}" in outcome.printed_command()
    assert summary(tmp_path)["status"] == "failed"
    assert [each.state for each in wandb_runs(tmp_path)] == ["failed"]


class StartsAProcess(Toy):
    def build_model(self):
        self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        return super().build_model()


def test_a_process_that_a_rank_has_started_ends_with_it(tmp_path):
    """Unlike a loader's workers, it does not watch its parent. `run` fails if a process is left."""
    run(*RUN, f"task._target_={__name__}.StartsAProcess", "trainer.steps=1", f"output_dir={tmp_path}").ok()


@pytest.mark.slow
def test_ctrl_c_saves_and_leaves_nothing(tmp_path):
    with Process(*RUN, "trainer.steps=1000000", "checkpoint.every=null", f"output_dir={tmp_path}") as command:
        wait_for(lambda: len(metrics(tmp_path)) > 3)
        second = run(*RUN, "trainer.steps=1000000", f"output_dir={tmp_path}")
        os.killpg(command.process.pid, signal.SIGINT)
        outcome = command.finish()
    assert (second.status, outcome.status) == (2, 130)
    assert "Traceback" not in outcome.output
    assert summary(tmp_path)["status"] == "stopped"
    assert f"To resume after step {metrics(tmp_path)[-1]['step']}" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["imports", "data"])
def test_ctrl_c_while_the_ranks_are_starting(tmp_path, phase):
    """Their start never ends, so only the signal can end the command."""
    words = stalling(tmp_path, data="sleep")
    if phase == "imports":
        words.append(customized(tmp_path, f"open('{tmp_path}/imports', 'w'); time.sleep(6000)"))
    with Process(*words, "launch.timeout_s=6000", "+task.stall_s=6000") as command:
        wait_for((tmp_path / phase).exists)
        os.killpg(command.process.pid, signal.SIGINT)
        outcome = command.finish()
    assert outcome.status == 130
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize("words", [[], ["-m", "seed=1,2"], ["autotune=grid"]])
def test_ctrl_c_inside_a_library_that_wraps_it(tmp_path, monkeypatch, words):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(LaunchSettings, "model_dump", interrupted)
    outcome = here(*RUN, "launch=debug", *words, f"output_dir={tmp_path}")
    assert outcome.status == 130
    assert "Error" not in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("SIGKILL", "killed by SIGKILL"),
        pytest.param("kill_worker", "loader's worker", marks=pytest.mark.full),
        pytest.param("hang", "no progress for 5 s", marks=pytest.mark.full),
    ],
)
def test_a_killed_or_hung_rank_restarts_from_the_last_checkpoint(ranks, tmp_path, fault, said):
    words = [*RUN, "trainer.steps=12", "task.seconds=[0.05,0,0]"]
    on(ranks(2), *words, f"output_dir={tmp_path}/unbroken").ok()
    words += [
        f"task.fault={fault}",
        f"+task.when={{rank:1,pass:8,once:{tmp_path}/once}}",
        "launch.timeout_s=5",
        f"data.workers={int(fault == 'kill_worker')}",
    ]
    outcome = run(*words, "wandb.mode=offline", f"output_dir={tmp_path}/run").ok()
    assert said in outcome.output
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    attempts = wandb_runs(tmp_path / "run")
    assert len(attempts) == 2
    assert attempts[0].id == attempts[1].id
    resumed_after = int(outcome.output.partition("Resuming after step ")[2].partition(".")[0])
    assert [row["step"] for row in attempts[1].history] == list(range(resumed_after + 1, 13))


@pytest.mark.slow
def test_restarts_are_limited_and_the_environment_reaches_the_ranks(tmp_path):
    words = [*RUN, "task.fault=SIGKILL", "launch.max_restarts=1", "launch.ranks_per_node=1"]
    outcome = run(*words, "launch.env.PYTHONVERBOSE=1", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert outcome.output.count("Restarting") == 1
    assert "import 'torch'" in (tmp_path / "logs" / "rank-0.log").read_text()


def test_out_of_memory_prints_the_command_with_the_next_smaller_mbs(ranks, tmp_path):
    words = [
        *RUN,
        "batch.size=24",
        "trainer.steps=6",
        "task.fault=oom",
        "+task.when={from_pass:5,from_size:12}",
    ]
    outcome = on(ranks(1), *words, "batch.mbs=12", "checkpoint.every=1", f"output_dir={tmp_path}")
    assert outcome.status == 1
    assert {"batch.size=24", "batch.mbs=8"} <= set(outcome.printed_command())
    on(ranks(1), *outcome.printed_command()).ok()


@pytest.mark.slow
def test_out_of_memory_under_auto_goes_on_with_a_smaller_mbs(ranks, tmp_path):
    words = [*RUN, "batch.mbs=auto", "trainer.steps=20", "task.seconds=[0.02,0,0]", "autotune.min_mbs=2"]
    words += ["task.fault=oom", f"+task.when={{rank:1,from_pass:10,from_size:4,armed:{tmp_path}/armed}}"]
    on(ranks(2), *words, "trainer.steps=1", f"output_dir={tmp_path}/tuning").ok()
    (tmp_path / "armed").touch()
    outcome = run(*words, f"output_dir={tmp_path}/run").ok()
    assert "Resuming with batch.mbs=2" in outcome.output
    assert (summary(tmp_path / "run")["mbs"], summary(tmp_path / "run")["batch_size"]) == (2, 8)
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, 21))


@pytest.mark.slow
def test_a_multirun_survives_a_failing_job(tmp_path):
    words = [*RUN, "trainer.steps=3", "wandb.mode=offline", "-m", "task.fault=null,raise,null"]
    assert run(*words, f"output_dir={tmp_path}").status == 1
    assert [summary(tmp_path / name)["status"] for name in "012"] == ["done", "failed", "done"]
    runs = [each for name in "012" for each in wandb_runs(tmp_path / name)]
    assert [each.state for each in runs] == ["finished", "failed", "finished"]
    assert len({each.id for each in runs}) == 3


@pytest.mark.slow
def test_torchrun_joins_one_folder(tmp_path):
    program = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "hydraspeed",
    )
    outcome = run("train", *RUN, "trainer.steps=2", program=program, cwd=tmp_path).ok()
    [folder] = tmp_path.glob("outputs/*/*")
    assert summary(folder)["world_size"] == 2
    assert outcome.output.count("Done:") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kills", [4, pytest.param(10, marks=pytest.mark.full)])
@pytest.mark.full
def test_sigkill_at_random_moments_changes_no_bit(ranks, tmp_path, kills):
    """It saves at every step, so most kills land in a save. They hit the command and single ranks in turn."""
    words = [*RUN, f"trainer.steps={30 * kills}", "checkpoint.every=1", "comm=fp16", "task.noisy=true"]
    on(ranks(2), *words, "checkpoint.every=null", f"output_dir={tmp_path}/unbroken").ok()
    folder, chance = tmp_path / "run", random.Random(kills)
    words += ["task.seconds=[0.01,0,0]", "launch.max_restarts=0", f"output_dir={folder}"]
    for kill in range(kills):
        reached = len(metrics(folder))
        with Process(*words) as command:
            wait_for(lambda reached=reached: len(metrics(folder)) > reached)
            time.sleep(chance.uniform(0, 0.3))
            victim = command.rank(chance.choice("01")) if kill % 2 else command.process
            victim.kill()
            assert command.finish().status in (1, -signal.SIGKILL)
    on(ranks(2), *words).ok()
    assert_same_run(folder, tmp_path / "unbroken")
