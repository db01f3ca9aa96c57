"""`make gpu-check`, rehearsed on CPUs."""

import os
import re
import shlex
import sys

import pytest

from tests.commands import ROOT, Process, wait_for

pytestmark = pytest.mark.slow

MODES = [f"stage {stage}" for stage in (0, 1, 2, 3)] + [f"stage {stage} + offload" for stage in (1, 2, 3)]
CONTENDERS = ("Trainer", "hydraspeed", "hydraspeed compiled", "bare compiled loop")
TWO, ONE = "gloo x2 cpu", "gloo x1 cpu"

# Python imports `sitecustomize` as it starts, which puts these faults into every rank.
FAULTS = """
import os, sys

if "RANK" in os.environ or {"hydraspeed", "hydraspeed.launch.fork_server"} & set(sys.orig_argv):
    import hydraspeed
    from benchmarks.gpu_check import tasks

    def initialize(config, real=hydraspeed.initialize, **arguments):
        engine, *rest = real(config=config, **arguments)
        zero, backward = config["zero_optimization"], engine.backward
        mode = zero["stage"], zero["offload_optimizer"]["device"]
        if mode == (1, "none") and os.environ["RANK"] == "1":
            raise RuntimeError("a planted crash")
        if mode == (2, "none"):
            engine.backward = lambda loss: backward(1.01 * loss)
        return engine, *rest

    def with_unsaved_state(self, model, batch, real=tasks.Preempted.losses):
        return {name: loss * (1 + self._passes / 100) for name, loss in real(self, model, batch).items()}

    def failing_without_the_allocator(self, model, batch, real=tasks.Oversized.losses):
        if len(batch[0]) > 2:
            raise MemoryError("only a claim")
        return real(self, model, batch)

    hydraspeed.initialize = initialize
    tasks.Preempted.losses = with_unsaved_state
    tasks.Oversized.losses = failing_without_the_allocator
"""
# The parts' own limits are for a machine with many cores, and nothing else to do.
REHEARSAL = ("--cpu", "--timeout=500")
FIRST_TEST_FAILS = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    assert item is not item.session.items[0], "a planted failure"
"""
HANG = """
import os, sys, time

if "hydraspeed" in sys.orig_argv:
    os.register_at_fork(after_in_child=lambda: time.sleep(400))
"""


def gpu_check(folder, *words, python=(sys.executable,), **variables):
    """Leaving the block also checks that no process is left."""
    arguments = shlex.join([*words, "--out", str(folder / "out")])
    variables["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    make = ("make", "--silent", "gpu-check", f"PYTHON={shlex.join(python)}", f"ARGS={arguments}")
    with Process(program=make, cwd=ROOT, env=variables) as process:
        return process.finish()


def table(outcome):
    """Rows of name, backend, result and detail. Only make's own complaint may follow them."""
    lines = [line for line in outcome.output.splitlines() if not line.startswith("make")]
    header = next(index for index, line in enumerate(lines) if line.split()[:2] == ["check", "backend"])
    return [re.split(r"  +", line, maxsplit=3) for line in lines[header + 1 :]]


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_rehearsal_passes_with_every_row(tmp_path):
    rows = table(gpu_check(tmp_path, *REHEARSAL).ok())
    timed = ("stage 0", "stage 2", "stage 2 + offload", "stage 3")
    assert [row[:3] for row in rows] == [
        ["CUDA tests", "per test", "SKIP"],
        *([f"oracle, {mode}", backend, "PASS"] for backend in (TWO, ONE) for mode in MODES),
        ["resume", TWO, "PASS"],
        *([f"verify, {name}", TWO, "PASS"] for name in ("Muon", "compile", "half weights")),
        ["sweep", TWO, "PASS"],
        *([f"step time, {kind}, {mode}", TWO, "PASS"] for kind in ("fp32", "bf16") for mode in timed),
        *([f"Llama on {data}, {each}", ONE, "PASS"] for data in ("chats", "texts") for each in CONTENDERS),
    ]
    assert all(detail.startswith("12 cases") for name, _, _, detail in rows if name.startswith("oracle"))


@pytest.mark.full
def test_a_wrong_result_or_a_crash_fails_its_own_row_and_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    (tmp_path / "first_test_fails.py").write_text(FIRST_TEST_FAILS)
    parts = ("tests", "oracle", "resume", "sweep")
    outcome = gpu_check(tmp_path, *REHEARSAL, *parts, PYTEST_PLUGINS="first_test_fails")
    assert outcome.status != 0
    expected = {
        ("CUDA tests", "per test"): "0 passed, 1 failed",
        ("oracle, stage 1", TWO): "exit status 1",
        ("oracle, stage 2", TWO): "first fp32 with fp32 wire: error",
        ("oracle, stage 2", ONE): "cases fail",
        ("resume", TWO): "tensors differ",
        ("sweep", TWO): "no trial is oom by the allocator's error: mbs 1 ok, 2 ok, 3 oom",
    }
    rows = table(outcome)
    failed = {(name, backend): detail for name, backend, result, detail in rows if result == "FAIL"}
    assert failed.keys() == expected.keys(), outcome.output
    assert all(expected[row] in failed[row] for row in expected), outcome.output
    assert sum(row[2] == "PASS" for row in rows) == 2 * len(MODES) - 3
    assert "a planted crash" in outcome.output and "a planted failure" in outcome.output


@pytest.mark.full
def test_a_part_that_hangs_is_ended_with_its_ranks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG)
    outcome = gpu_check(tmp_path, "--cpu", "sweep", "--timeout=15")
    assert outcome.status != 0
    assert table(outcome) == [["sweep", TWO, "FAIL", "the part timed out after 15 s"]]


@pytest.mark.full
def test_rows_outlast_a_command_that_is_killed(tmp_path):
    words = ("-m", "benchmarks.gpu_check", *REHEARSAL, "oracle", "--out", tmp_path)
    with Process(*words, program=(sys.executable,), cwd=ROOT) as process:
        wait_for(lambda: any("PASS" in path.read_text() for path in tmp_path.glob("*/results.txt")), 200)
        for each in process.offspring():
            each.kill()
        output = process.finish().output
    [kept] = (path.read_text().splitlines()[1:] for path in tmp_path.glob("*/results.txt"))
    assert 0 < len(kept) < 2 * len(MODES) and kept[0].startswith("PASS oracle, stage 0") and kept[0] in output


def test_the_gpu_tests_can_be_collected_with_only_what_it_asks_for(tmp_path):
    assert table(gpu_check(tmp_path, *REHEARSAL, "tests").ok())[0][:3] == ["CUDA tests", "per test", "SKIP"]


def test_without_a_gpu_it_says_so_and_starts_nothing(tmp_path):
    outcome = gpu_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert outcome.status != 0
    assert "No GPU" in outcome.output and "ARGS=--cpu" in outcome.output
    assert not list((tmp_path / "out").iterdir())


def test_missing_dependencies_are_named_in_one_line(tmp_path):
    # Without its site-packages, this Python has none of them.
    outcome = gpu_check(tmp_path, "--cpu", python=(sys.executable, "-S", "-E"), GPU_KIT=str(tmp_path))
    [line] = [line for line in outcome.output.splitlines() if not line.startswith("make")]
    assert outcome.status != 0
    assert all(name in line for name in ("hydra-core", "torch", "pytest-timeout", "make gpu-kit"))


def test_an_unknown_part_is_refused(tmp_path):
    outcome = gpu_check(tmp_path, "--cpu", "orcale")
    assert outcome.status != 0 and "no such part: orcale" in outcome.output
