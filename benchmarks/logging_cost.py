"""What measuring and logging add to the default run, W&B included.

Whole runs differ by more than the 2% in question. So this times every step of one run, and holds the mean
of a cycle of ten steps against the steps that lie furthest from a logged one.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from hydraspeed.tasks.lm import LanguageModel

STEPS, CYCLE, AUDITED, SETTLING = 612, 10, (210, 410, 610), 30


class Timed(LanguageModel):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._starts: list[float] = []

    def losses(self, model: Any, batch: Any) -> Any:
        self._starts.append(time.perf_counter())
        if len(self._starts) == STEPS and os.environ["RANK"] == "0":
            Path("starts.json").write_text(json.dumps(self._starts))
        return super().losses(model, batch)


def main() -> None:
    overrides = ["task._target_=benchmarks.logging_cost.Timed", f"trainer.steps={STEPS}", "comm=fp16"]
    overrides += ["trainer.eval_samples=0", "checkpoint.every=null", "wandb.mode=offline"]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "hydraspeed", *overrides]
        subprocess.run(
            command, cwd=scratch, env=os.environ | harness.ENVIRONMENT, check=True, capture_output=True
        )
        starts = json.loads(Path(scratch, "starts.json").read_text())
    seconds = {step: end - start for step, (start, end) in enumerate(pairwise(starts), 1)}
    ratios = []
    for logged in range(SETTLING, STEPS - CYCLE, CYCLE):
        # The clock starts in the interval before a logged step, and W&B's thread works in the one after.
        quiet = statistics.median(seconds[logged + offset] for offset in range(3, 8))
        ratios.append((sum(seconds[logged + offset] for offset in (-1, 0, 1)) - 3 * quiet) / (CYCLE * quiet))
    usual = statistics.median(seconds.values())
    audit = statistics.median(seconds[step] - usual for step in AUDITED) / (200 * usual)
    harness.say(f"A step of the default run takes {1e3 * usual:.0f} ms. Share added by")
    harness.report(
        "measuring and logging, the wire's audit included", [each + audit for each in ratios], at_most=0.02
    )


if __name__ == "__main__":
    main()
