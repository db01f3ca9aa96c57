"""A user's task with BatchNorm, and with two named training sets if asked."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def points(count):
    inputs = torch.linspace(-3, 3, 3 * count).view(count, 3).mul(count).sin()
    return TensorDataset(inputs, inputs.prod(1, keepdim=True))


class Regression:
    def __init__(self, batch_norm, named):
        self.batch_norm, self.named = batch_norm, named

    def build_model(self):
        norm = nn.BatchNorm1d(4) if self.batch_norm else nn.Identity()
        return nn.Sequential(nn.Linear(3, 4, bias=False), norm, nn.Tanh(), nn.Linear(4, 1))

    def build_dataset(self, split):
        if split == "train" and self.named:
            return {"few": points(5), "many": points(23)}
        return points(20 if split == "train" else 7)

    def losses(self, model, batch):
        return {"error": (model(batch[0]) - batch[1]).square().sum()}
