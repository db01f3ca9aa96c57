"""On a small disk that fills up."""

import contextlib
import subprocess
import threading
import time

import pytest

import hydraspeed.disk
from tests.commands import TOY, Process, here, metrics, on, summary, trials, wait_for

RUN = [*TOY, "batch.size=4", "trainer.log_every=1", "checkpoint.every=2"]


@pytest.fixture
def disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextlib.contextmanager
def full(disk):
    """Whatever is freed meanwhile is taken too."""
    done = threading.Event()
    with (disk / "filler").open("wb", buffering=0) as filler:

        def fill():
            with contextlib.suppress(OSError):
                while filler.write(bytes(1 << 16)):
                    pass

        def keep_full():
            while not done.wait(0.005):
                fill()

        fill()
        (thread := threading.Thread(target=keep_full)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
    (disk / "filler").unlink()


def fill_for(seconds, disk, once):
    def work():
        wait_for(once)
        with full(disk):
            time.sleep(seconds)

    (thread := threading.Thread(target=work)).start()
    return thread


@pytest.mark.full
@pytest.mark.slow
def test_four_seconds_cost_a_warning_and_no_line_though_the_task_prints(disk):
    words = [*RUN, "trainer.steps=150", "task.seconds=[0.04,0,0]", "task.fault=chatter", "wandb.mode=offline"]
    with Process(*words, f"output_dir={disk}/run", env={"TMPDIR": str(disk)}) as command:
        fill_for(4, disk, once=lambda: len(metrics(disk / "run")) > 10).join()
        outcome = command.finish().ok()
    assert "was full at step" in outcome.output
    assert [line["step"] for line in metrics(disk / "run")] == list(range(1, 151))


@pytest.mark.slow
def test_a_run_that_ends_meanwhile_waits_for_room(ranks, disk):
    filling = fill_for(2, disk, once=lambda: metrics(disk / "run"))
    on(ranks(2), *RUN, "trainer.steps=20", "task.seconds=[0.02,0,0]", f"output_dir={disk}/run").ok()
    filling.join()
    assert [line["step"] for line in metrics(disk / "run")] == list(range(1, 21))
    assert summary(disk / "run")["status"] == "done"
    assert (disk / "run" / "checkpoints" / "step-00000020" / "manifest.json").exists()


@pytest.mark.slow
def test_so_does_a_sweep(ranks, disk):
    filling = fill_for(1.5, disk, once=lambda: trials(disk / "sweep"))
    on(ranks(2), *RUN, "autotune=grid", f"output_dir={disk}/sweep").ok()
    filling.join()
    assert [line["status"] for line in trials(disk / "sweep")] == ["ok", "ok"]


@pytest.mark.slow
def test_a_disk_that_stays_full_fails_the_last_save_and_loses_no_checkpoint(ranks, disk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    words = [*RUN, f"output_dir={folder}"]
    on(ranks(2), *words, "trainer.steps=4").ok()
    subprocess.run(["mv", folder / "checkpoints", disk], check=True)
    (folder / "checkpoints").symlink_to(disk / "checkpoints")

    def impatiently():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hydraspeed.disk, "FULL_DISK_S", 0)
            return here(*words, "trainer.steps=8")

    with full(disk):
        outcome = ranks(2).run(impatiently)[0]
    assert outcome.status == 1
    assert "Training continues" in outcome.output
    assert "No space left" in outcome.output.rpartition("step-00000008")[2]
    assert "Resuming after step 4" in on(ranks(2), *words, "trainer.steps=8").ok().output
