"""`hydraspeed verify` on the built-in GPT, with what the oracle leaves out."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.processes import Command, Runner
from benchmarks.gpu_check.table import Failure, Row

_CASES = {
    "Muon": "optim=muon zero.stage=1",
    "compile": "compile=true backward=recompute backward.recompute_fraction=0.5",
    "half weights": "precision=bf16 half_weights=true zero.stage=2 zero.delta_gather=true",
}
_SMALL = "task.width=64 task.layers=2 task.context=32 batch.size=16 batch.gas=2 launch.max_restarts=0"


def check(machine: Machine, runner: Runner) -> list[Row]:
    def row(name: str) -> Row:
        log = runner.folder / f"{name.replace(' ', '-')}.log"
        words = ["-m", "hydraspeed", "verify", *_SMALL.split(), *_CASES[name].split()]
        try:
            runner.run(Command(words, log))
        except Failure as failure:
            return runner.report(Row(f"verify, {name}", str(machine.group), "FAIL", str(failure), log))
        verdict = " ".join(log.read_text("utf-8", "replace").split()).rpartition("At most, ")[2]
        return runner.report(Row(f"verify, {name}", str(machine.group), "PASS", verdict))

    with ThreadPoolExecutor(len(_CASES)) as pool:
        return list(pool.map(row, _CASES))
