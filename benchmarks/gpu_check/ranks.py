"""The parts whose rows are computed on warm ranks, by the program in rank_main.py."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.machine import Group, Machine
from benchmarks.gpu_check.processes import Command, Runner
from benchmarks.gpu_check.table import Failure, Row

# The arguments of each row's function, by the row's name.
Cases = dict[str, dict[str, Any]]

_MODES: Cases = {f"stage {stage}": {"stage": stage, "offload": False} for stage in (0, 1, 2, 3)}
_MODES |= {f"stage {stage} + offload": {"stage": stage, "offload": True} for stage in (1, 2, 3)}
_TIMED_MODES = ("stage 0", "stage 2", "stage 2 + offload", "stage 3")


def check_oracle(machine: Machine, runner: Runner) -> list[Row]:
    groups = [machine.group]
    if len(machine.gpus) < 2:
        # NCCL refuses two ranks on one GPU, and one rank shards nothing. The rehearsal does likewise.
        groups = [replace(machine.group, backend="gloo", ranks=2), replace(machine.group, ranks=1)]
    cases = {f"oracle, {name}": mode for name, mode in _MODES.items()}
    with ThreadPoolExecutor(len(groups)) as pool:
        tables = pool.map(lambda group: _rows(runner, group, "oracle", cases, threads=1), groups)
        return [row for rows in tables for row in rows]


def check_step_time(machine: Machine, runner: Runner) -> list[Row]:
    size = "tiny" if not machine.gpus else "large" if machine.free_bytes > 30e9 else "small"
    cases = {
        f"step time, {precision}, {name}": {**_MODES[name], "precision": precision, "size": size}
        for precision in ("fp32", "bf16")
        for name in _TIMED_MODES
    }
    # Offloading updates the weights on the CPU.
    threads = max(1, len(os.sched_getaffinity(0)) // machine.group.ranks)
    return _rows(runner, machine.group, "step_time", cases, threads)


def check_llama(data: str, machine: Machine, runner: Runner) -> list[Row]:
    if machine.gpus and machine.free_bytes < 60e9:
        return [Row(f"Llama on {data}", str(machine.group), "SKIP", "the Trainer needs a GPU with 60 GB")]
    cases = {
        f"Llama on {data}, {contender}": {"data": data, "contender": contender, "folder": str(runner.folder)}
        for contender in ("Trainer", "hydraspeed", "hydraspeed compiled", "bare compiled loop")
    }
    group, threads = replace(machine.group, ranks=1), len(os.sched_getaffinity(0)) if machine.gpus else 1
    return _rows(runner, group, "llama", cases, threads, row_timeout_s=240)


def _rows(
    runner: Runner, group: Group, module: str, cases: Cases, threads: int, row_timeout_s: float = 70
) -> list[Row]:
    """One launch serves all rows. A row that takes the ranks down fails, and new ranks serve the rest."""
    rows: list[Row] = []
    for launch in count(1):
        remaining = list(cases.items())[len(rows) :]
        if not remaining:
            break
        folder = runner.folder / f"{group.backend}-x{group.ranks}-launch-{launch}"
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps([asdict(group), module, remaining, row_timeout_s]))
        commands = [_rank(folder, rank, group.ranks, threads) for rank in range(group.ranks)]
        failure = Failure("the ranks ended without a result", commands[0].log)
        answers = partial(_answers, runner, group, [name for name, _ in remaining], folder)
        try:
            runner.run(*commands, meanwhile=answers)
        except Failure as error:
            failure = error
        rows += (answered := answers())
        unanswered = remaining[len(answered) :]
        # Rank 0 makes the file once the ranks have met. If they cannot, another launch would fare no better.
        for name, _ in unanswered[:1] if (folder / "results.jsonl").exists() else unanswered:
            rows.append(runner.report(Row(name, str(group), "FAIL", str(failure), failure.log)))
    return rows


def _answers(runner: Runner, group: Group, names: list[str], folder: Path) -> list[Row]:
    results = folder / "results.jsonl"
    # Without a line that is still being written.
    lines = results.read_text().split("\n")[:-1] if results.exists() else []
    return [
        runner.report(Row(name, str(group), "PASS" if passed else "FAIL", detail, folder / "rank-0.log"))
        for name, (passed, detail) in zip(names, map(json.loads, lines), strict=False)
    ]


def _rank(folder: Path, rank: int, size: int, threads: int) -> Command:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables["OMP_NUM_THREADS"] = threads
    if size == 1:  # The Trainer would spread over all that it sees.
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return Command(
        ["-m", "benchmarks.gpu_check.rank_main", folder],
        folder / f"rank-{rank}.log",
        {name: str(value) for name, value in variables.items()},
    )
