"""How the engine's time and memory grow with ten times the parameters, and with ten times the tensors."""

import gc
import statistics
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
from torch import nn

from benchmarks import harness
from benchmarks.contenders import adamw, engine_for
from benchmarks.memory import held_bytes

ROUNDS = 15


class Tensors(nn.Module):
    """Its gradient costs next to nothing, so what the engine adds stands out."""

    def __init__(self, count: int, length: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(length) for _ in range(count))

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


class Size:
    def __init__(self, count: int, length: int, device: torch.device) -> None:
        gc.collect()
        before = held_bytes()
        self._engine = engine_for("hydraspeed", Tensors(count, length), wire="fp16")
        self._with_engine()
        self.held = held_bytes() - before
        self._model = Tensors(count, length).to(device)
        self._optimizer = adamw(self._model)

    def overhead(self) -> float:
        return harness.timed(self._with_engine) - harness.timed(self._without)

    def _with_engine(self) -> None:
        self._engine.backward(self._engine())
        self._engine.step()

    def _without(self) -> None:
        self._model().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def measure() -> None:
    device = harness.join()
    harness.say("The engine's cost at ten times the size, against the cost before")
    for name, shapes in (
        ("parameters", [(20, 200_000), (20, 2_000_000)]),
        ("tensors", [(200, 1000), (2000, 1000)]),
    ):
        small, large = (Size(*shape, device) for shape in shapes)
        times = [(small.overhead(), large.overhead()) for _ in range(ROUNDS)]
        base = statistics.median(first for first, _ in times)
        harness.report(
            f"time added to a step, with 10 times the {name}",
            [second / base for _, second in times],
            at_most=10,
        )
        harness.report(f"memory held, with 10 times the {name}", [large.held / small.held], at_most=10)


if __name__ == "__main__":
    measure() if harness.is_rank() else harness.launch("benchmarks.scaling")
