"""What a command costs before it trains: a first job, a restart, and each later job of a multirun.

python -m benchmarks.start_up
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

ROUNDS, MORE = 7, 4
BARE_STEP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(4, 32)).square().mean().backward()
optimizer.step()
del model  # It holds the group, whose threads may abort the process if they outlive the interpreter.
dist.barrier()
dist.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
TRAIN = ["-m", "hydraspeed", "train", "trainer.steps=1", "launch.ranks_per_node=2"]
SMALL = [*TRAIN, "--config-dir", str(harness.ROOT / "benchmarks" / "conf"), "task=small"]


def seconds(*words: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bare_step.py").write_text(BARE_STEP)
        variables = os.environ | harness.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
        began = time.perf_counter()
        subprocess.run([sys.executable, *words], cwd=folder, env=variables, capture_output=True, check=True)
        return time.perf_counter() - began


def restarting(times: int) -> list[str]:
    return [
        *SMALL,
        "task._target_=benchmarks.tasks.Killed",
        f"+task.times={times}",
        f"launch.max_restarts={times}",
    ]


def main() -> None:
    commands = {
        "torchrun": [*TORCHRUN, "bare_step.py"],
        "small": SMALL,
        "gpt": TRAIN,
        "logged": [*SMALL, "wandb.mode=offline"],
        "gpt, logged": [*TRAIN, "wandb.mode=offline"],
        "restarts": restarting(MORE),
        "multirun": [*SMALL, "--multirun", f"seed=range({1 + MORE})"],
    }
    seconds(*SMALL)  # Fills the caches of the disk and of Python.
    rounds = [{name: seconds(*words) for name, words in commands.items()} for _ in range(ROUNDS)]

    def against_torchrun(name: str) -> list[float]:
        return [each[name] / each["torchrun"] for each in rounds]

    def added_by_one(name: str) -> list[float]:
        return [(each[name] - each["small"]) / MORE for each in rounds]

    harness.say("One step on two CPU ranks, against torchrun with one step of DistributedDataParallel")
    harness.report("a small model", against_torchrun("small"), at_most=0.9)
    harness.report(
        "the default GPT, with its validation and its sample", against_torchrun("gpt"), at_most=0.9
    )
    harness.report("the small model, with an offline W&B run", against_torchrun("logged"))
    harness.report("the GPT, with an offline W&B run", against_torchrun("gpt, logged"), at_most=0.9)
    harness.say("Seconds")
    harness.report("torchrun", [each["torchrun"] for each in rounds])
    harness.report("a restart after a rank was killed", added_by_one("restarts"), at_most=2)
    harness.report("each later job of a multirun", added_by_one("multirun"), at_most=2)


if __name__ == "__main__":
    main()
