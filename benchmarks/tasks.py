"""Tasks for the tuner's benchmark."""

import time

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


class Crowded(Small):
    """A pass has a fixed cost, and one that grows with the square of its size. So about 40 samples are best."""

    def losses(self, model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        time.sleep(0.003 * (1 + (len(batch[0]) / 40) ** 2))
        return super().losses(model, batch)
