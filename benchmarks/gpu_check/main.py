"""Runs the parts, and prints what they found."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import cuda_tests, ranks, resume, sweep, verify
from benchmarks.gpu_check.machine import Machine, probe
from benchmarks.gpu_check.processes import Runner, interrupted
from benchmarks.gpu_check.table import Failure, Results, Row, print_log_tails, print_table

Part = Callable[[Machine, Runner], list[Row]]

# With the probe, no part takes 10 minutes. A phase's parts run side by side: the later ones need all of the GPUs'
# memory, or all of their time.
_PROBE_TIMEOUT_S, _PART_TIMEOUT_S = 60, 500
_PHASES: list[dict[str, Part]] = [
    {"tests": cuda_tests.check, "oracle": ranks.check_oracle, "resume": resume.check, "verify": verify.check},
    {"sweep": sweep.check},
    {"step-time": ranks.check_step_time},
    {"llama-chats": partial(ranks.check_llama, "chats")},
    {"llama-texts": partial(ranks.check_llama, "texts")},
]


def main(arguments: Namespace) -> int:
    began = time.monotonic()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: interrupted.set())
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        folder = _new_folder(arguments.out)
    except OSError as error:
        sys.exit(f"gpu-check cannot make a folder for its logs: {error}. Choose another place with --out.")
    machine = _find_machine(folder, arguments.cpu)
    print(f"{machine}\nLogs are in {folder}", flush=True)

    rows: list[Row] = []
    results, timeout_s = Results(folder / "results.txt"), arguments.timeout or _PART_TIMEOUT_S
    (folder / "results.txt").write_text(f"{machine}\n", "utf-8")
    for parts in _PHASES:
        with ThreadPoolExecutor(len(parts)) as pool:
            running = [
                pool.submit(_run, name, part, machine, Runner(folder / name, timeout_s, results.add))
                for name, part in parts.items()
                if name in arguments.parts
            ]
        rows += [row for each in running for row in each.result()]

    print_log_tails(rows)
    passed, failed, skipped = (sum(row.status == each for row in rows) for each in ("PASS", "FAIL", "SKIP"))
    print(f"\n{machine}")
    print(f"{passed} rows passed, {failed} failed, {skipped} skipped, in {time.monotonic() - began:.0f} s\n")
    print_table(rows)
    return int(failed > 0)


def _new_folder(parent: Path) -> Path:
    """Always a new one, since `train` would resume what an earlier check had left."""
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("gpu-check-%Y%m%d-%H%M%S-"), dir=parent)).resolve()


def _find_machine(folder: Path, cpu: bool) -> Machine:
    try:
        machine = probe(Runner(folder, _PROBE_TIMEOUT_S))
    except Failure as failure:
        print_log_tails([Row("torch", "-", "FAIL", str(failure), failure.log)])
        sys.exit(f"gpu-check could not ask torch for its GPUs: {failure}.")
    if not machine.gpus and not cpu:
        # torch warns of a driver that is too old.
        sys.stderr.write((folder / "machine.log").read_text("utf-8", "replace"))
        shutil.rmtree(folder)
        sys.exit(
            f"No GPU: torch {machine.torch_version} in {sys.executable} sees no CUDA device. "
            "To rehearse on CPUs: make gpu-check ARGS=--cpu"
        )
    return machine


def _run(name: str, part: Part, machine: Machine, runner: Runner) -> list[Row]:
    began = time.monotonic()
    runner.folder.mkdir()
    try:
        rows = part(machine, runner)
    except Failure as failure:
        rows = [Row(name, str(machine.group), "FAIL", str(failure), failure.log)]
    except Exception as error:  # Such as a result file that is missing. The other parts still count.
        log = runner.folder / "error.log"
        log.write_text(traceback.format_exc(), "utf-8")
        rows = [Row(name, str(machine.group), "FAIL", repr(error), log)]
    rows = list(map(runner.report, rows))
    verdict = "FAILED" if any(row.status == "FAIL" for row in rows) else "done"
    # One write, since other parts may end at the same moment.
    print(f"{name}: {verdict} after {time.monotonic() - began:.0f} s\n", end="", flush=True)
    return rows
