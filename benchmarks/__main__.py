"""`make bench` runs every benchmark, and `make bench ARGS="autotune checkpoint"` just those."""

import subprocess
import sys

NAMES = (
    "step_time",
    "trainer",
    "release",
    "wire_bytes",
    "deltas",
    "recompute",
    "memory",
    "launches",
    "start_up",
    "checks",
    "parity",
    "autotune",
    "plan",
    "verify",
    "checkpoint",
    "logging_cost",
    "recipe",
    "halving",
    "streams",
    "represent",
    "router",
    "chat",
    "chat_memory",
    "post_training",
    "pretraining",
    "scaling",
    "report",
)

unknown = set(sys.argv[1:]) - set(NAMES)
if unknown:
    sys.exit(f"No such benchmark: {', '.join(unknown)}. Choices: {', '.join(NAMES)}")
statuses = [
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode for name in sys.argv[1:] or NAMES
]
sys.exit(any(statuses))
