"""A task of your own: tell three interleaved spirals apart. From this folder:

python -m hydraspeed train --config-dir conf experiment=spirals
"""

import math

import torch
from torch import nn
from torch.utils.data import TensorDataset

ARMS = 3


class Spirals:
    def __init__(self, points: int, width: int, noise: float) -> None:
        self.points, self.width, self.noise = points, width, noise

    def build_model(self) -> nn.Module:
        blocks = [nn.Sequential(nn.Linear(self.width, self.width), nn.GELU()) for _ in range(3)]
        return nn.Sequential(nn.Linear(2, self.width), *blocks, nn.Linear(self.width, ARMS))

    def build_dataset(self, split: str) -> TensorDataset:
        count = self.points if split == "train" else self.points // 5
        generator = torch.Generator().manual_seed(0 if split == "train" else 1)
        arm = torch.arange(count) % ARMS
        radius = 0.3 + 2 * torch.rand(count, generator=generator)
        angle = 2 * math.pi * arm / ARMS + 2 * radius + self.noise * torch.randn(count, generator=generator)
        return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        points, arms = batch
        # A sum, not a mean: the trainer divides by the count over all micro-batches and ranks.
        return {"arm": nn.functional.cross_entropy(model(points), arms, reduction="sum")}

    def metrics(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        points, arms = batch
        return {"accuracy": (model(points).argmax(dim=1) == arms).sum()}
