"""The time and size of the report on 100,000 logged steps, and what it adds to the end of a short run."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import report, say

METRICS = [
    *(f"train/{name}" for name in ("loss", "loss/a", "loss/b", "grad_norm", "lr", "loss_scale")),
    *(f"perf/{name}" for name in ("samples_per_s", "tokens_per_s", "peak_memory_mb")),
    *(f"time/{name}_ms" for name in ("step", "data", "forward", "backward", "exchange", "optimizer")),
    *("comm/bytes", "comm/rel_error", "grad/norm/a", "grad/norm/b", "grad/cosine/a/b"),
]
SPIKE = 987.654
WRITE = (
    "import pathlib, sys; from hydraspeed.report.page import write_report; "
    "write_report(pathlib.Path(sys.argv[1]))"
)


def log(folder: Path, steps: int) -> None:
    generator = random.Random(0)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            line = {"step": step} | {name: generator.random() for name in METRICS}
            print(json.dumps(line | ({"train/loss": SPIKE} if step == 54_321 else {})), file=file)


def seconds(folder: Path) -> float:
    """In a new process, so that the imports count."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", WRITE, folder], check=True)
    return time.perf_counter() - began


def main() -> None:
    say(f"The report on a run that logs {len(METRICS)} metrics")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log(folder, 20)
        report("20 steps: seconds", [seconds(folder) for _ in range(3)], at_most=0.5)
        log(folder, 100_000)
        report("100,000 steps: seconds", [seconds(folder) for _ in range(3)], at_most=10)
        page = (folder / "report.html").read_bytes()
        report("100,000 steps: MB", [len(page) / 1e6], at_most=10)
        report("100,000 steps: one-step spikes kept, of 1", [page.count(b",%g," % SPIKE)], at_least=1)


if __name__ == "__main__":
    main()
