"""What the search for a dependence on the split adds to a command's start.

It is timed in a fresh rank, so it is also charged with the first use of each kernel.
"""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.start_up import TRAIN, seconds
from benchmarks.steps import Steps
from hydraspeed.train.split_check import SplitCheck

CASES = {
    "the default GPT": [],
    "word2vec": ["task=word2vec"],
    "the README's chat model": ["experiment=chat", f"task.path={harness.ROOT / 'examples' / 'chats.jsonl'}"],
}


def measure(name: str, whole: float) -> None:
    steps = Steps(*CASES[name])
    check = SplitCheck(
        steps.workload, steps.engine, steps.settings.batch.plan(steps.world.size), lambda: None
    )
    taken = harness.timed(lambda: [*check.of_training(), *check.of_validation(with_losses=False)])
    harness.report(f"{name}: {taken:.2f} of {whole:.1f} s", [taken / whole], at_most=0.05)


if __name__ == "__main__":
    if harness.is_rank():
        measure(sys.argv[1], float(sys.argv[2]))
    else:
        harness.say("The check's share of a command of one step on two ranks, without validation")
        for case, overrides in CASES.items():
            whole = min(seconds(*TRAIN, *overrides, "trainer.eval_samples=0") for _ in range(2))
            harness.launch("benchmarks.checks", case, str(whole))
