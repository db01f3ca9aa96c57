"""Every phase has a deadline, and slow work that is alive is no hang."""

import contextlib
import os
import re
import signal
import socket
import sys

import psutil
import pytest

from hydraspeed.disk import wait_until
from hydraspeed.launch import hangs
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.job import log_path
from hydraspeed.launch.node import Node, NodeLost, serve_store
from hydraspeed.launch.signals import DUMP_STACKS
from hydraspeed.launch.stacks import describe_line, stack_of
from tests.commands import ROOT, TOY, Process, run, summary, wait_for
from tests.covering import in_full

RUN = [*TOY, "task._target_=tests.stalling.Stalling", "batch.size=8", "trainer.steps=6", "launch.timeout_s=3"]


def stalling(folder, **stalls):
    ways = ",".join(f"{phase}:{how}" for phase, how in stalls.items())
    return [*RUN, f"+task.stalls={{{ways}}}", f"+task.marks={folder}", f"output_dir={folder}/run"]


def customized(folder, code):
    """The override under which the fork server runs `code` as it starts."""
    (folder / "sitecustomize.py").write_text(f"import os, time\n{code}\n")
    return f"launch.env.PYTHONPATH='{folder}{os.pathsep}{os.environ['PYTHONPATH']}'"


def hang_messages(output):
    return re.findall(
        rf"no progress for 3 s: rank (\d) on {socket.gethostname()} is behind\. It (.*)", output
    )


@pytest.mark.slow
def test_a_rank_that_stalls_in_any_phase_is_named_with_its_step_and_line(tmp_path):
    stalls = {
        "data": "sleep",
        "broadcast": "suspend",
        "step": "hold_the_lock",
        "validation": "sleep",
        "save": "sleep",
    }
    words = [*stalling(tmp_path, **stalls), "launch.max_restarts=4", "wandb.mode=offline"]
    outcome = run(*words)
    assert outcome.status == 1
    expected = [
        r"is building the data sets, before step 1, at .*stalling.py:\d+ in stall: `time.sleep\(seconds\)`",
        r"was suspended, as by SIGSTOP, building the model and broadcasting .* `os.kill",
        r"is in step 5, at .* `re.match",
        r"is validating after step 6, at .* `time.sleep",
        r"is saving after step 6, at .* `time.sleep",
    ]
    for (rank, text), pattern in zip(hang_messages(outcome.output), expected, strict=True):
        assert rank == "1"
        assert re.match(pattern, text)
    assert "rank 1" in summary(tmp_path / "run")["error"]


@pytest.mark.slow
def test_at_stage_3_the_others_wait_in_a_gather_and_are_not_named(tmp_path):
    outcome = run(*stalling(tmp_path, block="sleep"), "zero.stage=3", "launch.max_restarts=0")
    assert [rank for rank, _ in hang_messages(outcome.output)] == ["1"]


@pytest.mark.slow
def test_ranks_that_spin_in_a_read_of_their_device_have_hung_and_are_not_named(tmp_path):
    words = [*stalling(tmp_path, validation="sleep", save="sleep"), "+task.peers=stuck_device"]
    outcome = run(*words, "+task.stall_s=20", "launch.max_restarts=1")
    assert [(rank, text.partition(",")[0]) for rank, text in hang_messages(outcome.output)] == [
        ("1", "is validating after step 6"),
        ("1", "is saving after step 6"),
    ]


@pytest.mark.full
@pytest.mark.slow
def test_a_rank_that_never_connects_is_named(tmp_path):
    path = customized(
        tmp_path,
        "import torch.distributed as dist\n"
        "def late(*args, real=dist.new_group, **kwargs):\n"
        "    time.sleep(600 * int(os.environ['RANK']))\n"
        "    return real(*args, **kwargs)\n"
        "dist.new_group = late",
    )
    outcome = run(*stalling(tmp_path), path, "launch.max_restarts=0")
    [(rank, text)] = hang_messages(outcome.output)
    assert rank == "1"
    assert text.startswith(
        f"is connecting to the other ranks, before step 1, at {tmp_path}/sitecustomize.py:4"
    )


@pytest.mark.slow
@pytest.mark.full
def test_slow_work_is_no_hang_but_a_loop_in_a_step_is(tmp_path):
    stalls = {
        "data": "child",
        "first_step": "compute",
        "broadcast": "one_long_call",
        "validation": "slow_device",
        "save": "read",
        "step": "compute",
    }
    outcome = run(*stalling(tmp_path, **stalls), "+task.stall_s=5", "+task.rank=0").ok()
    [(rank, text)] = hang_messages(outcome.output)
    assert rank == "0"
    assert text.startswith("is in step 5")
    assert all((tmp_path / phase).exists() for phase in stalls)


@pytest.mark.slow
def test_sigterm_ends_a_save_that_hangs_long_before_the_timeout(tmp_path):
    with Process(
        *stalling(tmp_path, save="sleep"),
        "launch.timeout_s=6000",
        clocks={"launch.hangs._IDLE_WHEN_STOPPING_S": 2},
    ) as command:
        wait_for((tmp_path / "save").exists)
        command.process.send_signal(signal.SIGTERM)
        outcome = command.finish()
    assert outcome.status == 143
    assert "rank 1" in outcome.output
    assert summary(tmp_path / "run")["status"] == "stopped"


A_RANK = """
import ctypes, itertools, pathlib, sys, torch
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.sampler import Sampler
from tests.stalling import Device

heartbeat, device = Heartbeat(pathlib.Path(sys.argv[1]), 0), Device()
Sampler(heartbeat, 1).watch(torch.device("cpu"))
heartbeat.signs.has_accelerator = True
device.queue(60)
heartbeat.begin("spinning")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "hangs_there"),
    [
        # As NCCL does while it connects, when the device has nothing to do.
        ("exec('while True: pass', {'__name__': 'torch.distributed.distributed_c10d'})", True),
        *in_full(("exec('while True: pass', {'__name__': 'torch.distributed.checkpoint.planner'})", False)),
        # Neither of these lets go of Python's lock.
        ("device.synchronize(library=ctypes.PyDLL)", True),
        *in_full(("list(map(sum, itertools.repeat(range(1000))))", False)),
    ],
)
def test_a_busy_core_is_progress_only_if_the_rank_is_not_waiting(tmp_path, code, hangs_there):
    heartbeat, node = Heartbeat(tmp_path, 0), Node(0, ["here"], 1, False, serve_store(alone=True))
    watch = hangs.HangWatch([heartbeat], node, "attempt", timeout_s=1.2)
    with Process("-c", A_RANK + code, tmp_path, program=[sys.executable], cwd=ROOT) as rank:
        wait_for(lambda: heartbeat.signs.beats)
        ran_out = wait_until(lambda: watch.has_run_out({0: rank.process}, False), 30 if hangs_there else 4)
        rank.process.kill()
    assert ran_out == hangs_there


def test_the_heartbeats_own_page_going_to_disk_is_no_progress(tmp_path):
    """The kernel counts a write each time that a mapped page is changed after it was flushed."""
    heartbeat, node = Heartbeat(tmp_path, 0), Node(0, ["here"], 1, False, serve_store(alone=True))
    watch = hangs.HangWatch([heartbeat], node, "attempt", timeout_s=1.2)
    script = (
        "import sys, time, pathlib; from hydraspeed.launch.heartbeat import Heartbeat\n"
        "signs = Heartbeat(pathlib.Path(sys.argv[1]), 0).signs\n"
        "while True: signs.sampled_at = signs.worked_at = time.monotonic(); time.sleep(0.1)"
    )
    with Process("-c", script, tmp_path, program=[sys.executable]) as rank:
        ranks = {0: psutil.Process(rank.process.pid)}
        with (tmp_path / "heartbeat-0").open("rb") as file:
            wait_for(lambda: heartbeat.signs.sampled_at)
            wait_for(lambda: os.fsync(file) or watch.has_run_out(ranks, stopping=False), 15)
        rank.process.kill()


def test_a_node_that_does_not_come_is_named():
    node = Node(0, ["alpha", "beta"], 1, False, serve_store(alone=True))
    with pytest.raises(NodeLost, match="beta has not answered"):
        node.gather("session", None, within_s=0.1)


SUSPENDS_ITSELF = f"""
import faulthandler, os, signal, sys, threading, time
faulthandler.register({int(DUMP_STACKS)}, open(sys.argv[1], "a"))
for _ in range(8):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(60)
"""


def test_a_suspended_rank_is_shown_where_it_stood_whichever_thread_wakes_first(tmp_path):
    script, ranks = tmp_path / "rank.py", {}
    script.write_text(SUSPENDS_ITSELF)
    log_path(tmp_path, 0).parent.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        for rank in range(20):
            started = stack.enter_context(Process(script, log_path(tmp_path, rank), program=[sys.executable]))
            stack.callback(started.process.kill)
            ranks[rank] = Heartbeat(tmp_path, rank), psutil.Process(started.process.pid)
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for _, each in ranks.values()))
        hangs.diagnose(ranks, tmp_path, 3)
        logs = [log_path(tmp_path, rank) for rank in ranks]
        wait_for(lambda: all("<module>" in log.read_text() for log in logs))
    lines = {describe_line(stack_of(0, log.read_text())) for log in logs}
    assert lines == {f"{script}:6 in <module>: `os.kill(os.getpid(), signal.SIGSTOP)`"}
