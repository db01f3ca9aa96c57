"""Whether `verify` raises false alarms, and names seeded faults, at each stage and wire type.

python -m benchmarks.verify
"""

import contextlib
import io
import sys
import tempfile
from itertools import product
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.plan import OWN_CONF, save_llama
from hydraspeed.cli.main import main

EXAMPLES = harness.ROOT / "examples"
FAULTS = {
    "TakesAMean": "a mean in place of a sum",
    "HasInBatchNegatives": "in-batch negatives",
    "CountsBatches": "counts do not add up",
}


def outcomes(folder: Path, *words: str) -> list[tuple[int, str]]:
    found = []
    for stage, wire in product(range(4), ("fp32", "fp16", "bf16", "int8")):
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(
                ["verify", *words, f"zero.stage={stage}", f"comm={wire}", "batch.size=12", "batch.mbs=3"]
            )
        found.append((status, output.getvalue()))
    return found


def run(scratch: Path) -> None:
    chats = ["task=hf_lm", f"task.model={scratch}", "task.context=16"]
    tasks = {
        "lm": (scratch, "task.layers=2"),
        "word2vec": (scratch, "task=word2vec"),
        "hf_lm": (scratch, *chats),
        "hf_lm with LoRA": (scratch, *chats, "task.lora.rank=4"),
        "spirals": (EXAMPLES / "own_task", "--config-dir", "conf", "experiment=spirals"),
        "classifier": (EXAMPLES / "experiment", "--config-dir", "conf", "experiment=classifier"),
        "two_towers": (EXAMPLES / "experiment", "--config-dir", "conf", "experiment=two_towers"),
    }
    harness.say("Of 16 combinations of a stage and a wire type")
    for name, task in tasks.items():
        harness.report(
            f"false alarms on {name}", [sum(status != 0 for status, _ in outcomes(*task))], at_most=0
        )
    for task, cause in FAULTS.items():
        found = outcomes(scratch, *OWN_CONF, "task=small", f"task._target_=benchmarks.tasks.{task}")
        named = sum(status == 1 and cause in output for status, output in found)
        harness.report(f"found and named: {cause}", [named], at_least=16)


if __name__ == "__main__":
    if harness.is_rank():
        harness.join()
        run(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            save_llama(Path(folder), width=48, layers=2)
            harness.launch("benchmarks.verify", folder)
