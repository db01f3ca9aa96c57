"""Tasks for the benchmarks of start-up, the tuner, `plan` and `verify`."""

import os
import signal
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Small:
    """A perceptron of 33,000 parameters."""

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def build_dataset(self, split: str) -> TensorDataset:
        return TensorDataset(torch.randn(4096 if split == "train" else 64, 64))

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"error": (model(batch[0]) - batch[0]).square().sum()}


class Killed(Small):
    """The last rank dies in its first pass, in the first `times` attempts. They are counted in the working folder."""

    def __init__(self, times: int) -> None:
        self.times = times

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        if os.environ["RANK"] == "1" and (deaths := len(list(Path().glob("death-*")))) < self.times:
            Path(f"death-{deaths}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().losses(model, batch)


class Crowded(Small):
    """A pass has a fixed cost, and one that grows with the square of its size. So about 40 samples are best."""

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        time.sleep(0.003 * (1 + (len(batch[0]) / 40) ** 2))
        return super().losses(model, batch)


class Images:
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(3, 32, 32), index % 10


class Convolutional:
    """Eight convolutions on small images, with 2.6 million parameters."""

    def build_model(self) -> nn.Module:
        widths = [3, 64, 64, 128, 128, 256, 256, 256, 256]
        blocks = [
            nn.Sequential(
                nn.Conv2d(wide, wider, 3, 1 + (wider == 2 * wide), 1), nn.BatchNorm2d(wider), nn.ReLU()
            )
            for wide, wider in pairwise(widths)
        ]
        return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))

    def build_dataset(self, split: str) -> Images | None:
        return Images() if split == "train" else None

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"label": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


class Knee(Small):
    """A pass of n samples takes 4 + n ms, plus the square of what n exceeds the knee by."""

    def __init__(self, knee: int) -> None:
        self.knee = knee

    def milliseconds(self, samples: int) -> int:
        return 4 + samples + max(0, samples - self.knee) ** 2

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        time.sleep(self.milliseconds(len(batch[0])) / 1000)
        return super().losses(model, batch)


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return (hidden * self.weight).relu().tanh()


class Bulky(Small):
    """Much memory for little arithmetic: 17 million parameters, and tensors of 4 MB, which fragment the heap."""

    def build_model(self) -> nn.Module:
        return nn.Sequential(*(Scale(1 << 20) for _ in range(16)))

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        time.sleep(0.3)  # So that larger passes are faster.
        return {"error": model(batch[0][:, :1]).square().sum()}


class Broad(Small):
    """Activations in tensors of 32 MB for each sample, which glibc hands back as soon as they are freed."""

    def build_model(self) -> nn.Module:
        return nn.Sequential(Scale(1 << 17), Scale(1 << 17))

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"error": model(batch[0][:, :, None]).sum()}


class TakesAMean(Small):
    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"error": (model(batch[0]) - batch[0]).square().mean()}


class HasInBatchNegatives(Small):
    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        scores = model(batch[0]) @ batch[0].T
        return {"match": nn.functional.cross_entropy(scores, torch.arange(len(scores)), reduction="sum")}


class CountsBatches(Small):
    def counts(self, batch: list[torch.Tensor]) -> dict[str, int]:
        return {"error": 1}
