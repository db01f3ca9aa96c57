"""A step with half of the blocks recomputed, in turns with one that recomputes all."""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.steps import Steps

MODEL = ["task.width=256", "task.layers=8", "task.context=256", "batch.size=8", "backward=recompute"]

if __name__ == "__main__":
    if harness.is_rank():
        harness.join()
        whole, half = (Steps(*MODEL, f"backward.recompute_fraction={each}") for each in (1, 0.5))
        # In its first passes, a block is run to its end again, and compared.
        ratios = harness.in_turns(whole.step, half.step, rounds=28)[7:]
        harness.report("the speed with half of 8 blocks recomputed, against all", ratios, at_least=1.1)
    else:
        harness.launch("benchmarks.recompute")
