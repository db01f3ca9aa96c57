"""The bytes that a step sends for each parameter with zero.delta_gather, counted by the kernel on two ranks."""

import os
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.steps import Steps
from benchmarks.wire_bytes import kernel_bytes

MODEL = ["task.width=384", "task.layers=4", "task.heads=6", "task.context=64", "batch.size=8"]
WAY = ["precision=bf16", "half_weights=true", "zero.stage=2", "zero.delta_gather=true"]
# With bf16 gradients, the most that each rate may take.
RATES = {1e-5: 2.4, 3e-4: 2.9, 3e-3: None}
STEPS = 40


def main() -> None:
    for wire in ("bf16", "int8"):
        harness.say(
            f"With {wire} gradients, and without the factor (N-1)/N: bytes for a parameter at a rate of"
        )
        for rate, most in RATES.items():
            run = Steps(*MODEL, *WAY, f"comm={wire}", f"optim.lr={rate}")
            sent, count = [], sum(each.numel() for each in run.engine.model.parameters())
            for _ in range(STEPS):
                before = kernel_bytes()
                run.step()
                sent.append(2 * (kernel_bytes() - before) / count)
            harness.report(f"{rate:g}", sent, at_most=most if wire == "bf16" else None)
            harness.report("  the mean of the first 5 steps", [sum(sent[:5]) / 5])
            harness.report("  the worst step", [max(sent)])
            run.engine.close()


if __name__ == "__main__":
    if harness.is_rank():
        harness.join()
        main()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        harness.launch("benchmarks.deltas")
