"""Sorts points into four classes, one of them rare, and is judged by macro-F1. See docs/how-to/evaluate.md."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hydraspeed.errors import ConfigError

SIZES = {"train": 1024, "val": 512, "test": 512}
FEATURES = 16


class Classifier:
    def __init__(self, classes: int, width: int) -> None:
        self.classes, self.width = classes, width

    def build_model(self) -> nn.Module:
        blocks = [nn.Sequential(nn.Linear(self.width, self.width), nn.GELU()) for _ in range(2)]
        return nn.Sequential(nn.Linear(FEATURES, self.width), *blocks, nn.Linear(self.width, self.classes))

    def build_dataset(self, split: str) -> TensorDataset:
        if split not in SIZES:
            raise ConfigError(f"This task has no split '{split}', only {', '.join(SIZES)}.")
        generator = torch.Generator().manual_seed(list(SIZES).index(split))
        shares = torch.tensor([1.0] * (self.classes - 1) + [0.2])
        labels = torch.multinomial(shares, SIZES[split], replacement=True, generator=generator)
        noise = torch.randn(SIZES[split], FEATURES, generator=generator)
        return TensorDataset(2.5 * nn.functional.one_hot(labels, FEATURES) + noise, labels)

    def losses(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        points, labels = batch
        return {"label": nn.functional.cross_entropy(model(points), labels, reduction="sum")}

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        # F1 is no sum over samples, but the confusion matrix that it comes from is.
        points, labels = batch
        cells = labels * self.classes + model(points).argmax(dim=1)
        return {"confusion": cells.bincount(minlength=self.classes**2).view(self.classes, self.classes)}

    def summarize_metrics(self, totals: dict[str, Tensor]) -> dict[str, Tensor]:
        confusion = totals["confusion"]
        f1 = 2 * confusion.diag() / (confusion.sum(dim=0) + confusion.sum(dim=1)).clamp(min=1)
        return {"macro_f1": f1.mean(), "accuracy": confusion.trace() / confusion.sum()}

    def predict(self, model: nn.Module, batch: list[Tensor]) -> list[dict[str, Any]]:
        confidences, labels = model(batch[0]).softmax(dim=1).max(dim=1)
        return [
            {"label": label, "confidence": confidence}
            for label, confidence in zip(labels.tolist(), confidences.tolist(), strict=True)
        ]
