"""What `represent` costs: steps with in-batch negatives over the whole batch, against the same passes without it."""

import sys
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.steps import Steps

MBS, ROUNDS = 4, 15


class OwnNegatives:
    """Each micro-batch's samples are the only negatives."""

    def __init__(self, **unused: Any) -> None:
        pass

    def build_model(self) -> nn.Module:
        return harness.transformer(torch.device("cpu"), width=192)

    def build_dataset(self, split: str) -> Tensor:
        return torch.randint(harness.VOCABULARY, (256, 2, harness.CONTEXT))

    def rows(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(batch.flatten(0, 1)).mean(dim=1).unflatten(0, (-1, 2))

    def contrast(self, rows: Tensor) -> dict[str, Tensor]:
        logits = rows[:, 0] @ rows[:, 1].T
        return {"match": -logits.log_softmax(dim=1).diagonal().sum()}

    def losses(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        return self.contrast(self.rows(model, batch))


class AllNegatives(OwnNegatives):
    couples_samples = True
    represent = OwnNegatives.rows

    def losses(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        return self.contrast(batch)


def measure() -> None:
    harness.say("A step's time with represent(), against the same passes without it, on two ranks")
    for stage in (0, 3):
        for gas in (1, 2, 8):
            overrides = [f"zero.stage={stage}", f"batch.mbs={MBS}", f"batch.gas={gas}"]
            steps = [
                Steps(f"task._target_=benchmarks.represent.{task}", *overrides).step
                for task in ("AllNegatives", "OwnNegatives")
            ]
            ratios = harness.in_turns(*steps, ROUNDS)
            # With one micro-batch no pass runs twice, and the target of 1 is within the spread.
            harness.report(f"stage {stage}, gas {gas}", ratios, at_most=1.5 if gas > 1 else None)


if __name__ == "__main__":
    if not harness.is_rank():
        harness.launch("benchmarks.represent")
    else:
        measure()
