"""A classifier and a two-tower model, which use all that a task may, and plain PyTorch's training of them."""

import copy
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from hydraspeed.data.order import Order
from hydraspeed.errors import ConfigError

CLASSES, SIZES = 3, {"train": 40, "val": 11, "test": 13, "other": 2}


def command(task, folder, *overrides, **arguments):
    """SGD at a constant rate of 0.1, as `oracle` has it."""
    own = [f"+task.{name}={value}" for name, value in arguments.items()]
    chosen = [
        "--config-dir",
        Path(__file__).parent / "conf",
        "task=bare",
        f"task._target_={task.__module__}.{task.__name__}",
    ]
    return [
        *chosen,
        *own,
        "optim=sgd",
        "schedule=constant",
        "batch.size=10",
        *overrides,
        f"output_dir={folder}",
    ]


def points(split):
    if split not in SIZES:
        raise ConfigError(f"There is no split {split}.")
    generator = torch.Generator().manual_seed(SIZES[split])
    labels = torch.randint(CLASSES, (SIZES[split],), generator=generator)
    inputs = torch.randn(SIZES[split], 4, generator=generator) + functional.one_hot(labels, 4)
    return TensorDataset(inputs, labels, torch.arange(SIZES[split]))


def tower(outputs, dropout=0.0):
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)]
    return nn.Sequential(nn.Linear(4, 6), nn.Sequential(*blocks), nn.Linear(6, outputs))


def macro_f1(confusion):
    return (2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1)).clamp(min=1)).mean()


class Classifier:
    def __init__(self, named=False, outputs=CLASSES):
        self.named, self.outputs = named, outputs

    def build_model(self):
        return tower(self.outputs)

    def build_dataset(self, split):
        return (
            {"near": points(split), "far": points("other")}
            if self.named and split != "train"
            else points(split)
        )

    def losses(self, model, batch):
        return {"label": functional.cross_entropy(model(batch[0]).float(), batch[1], reduction="sum")}

    def metrics(self, model, batch):
        pairs = batch[1] * self.outputs + model(batch[0]).argmax(1)
        return {"confusion": pairs.bincount(minlength=self.outputs**2).view(self.outputs, -1)}

    def summarize_metrics(self, totals):
        return {"f1": macro_f1(totals["confusion"]), "seen": totals["confusion"].sum()}

    def predict(self, model, batch):
        return [
            {"index": int(index), "logits": row} for index, row in zip(batch[2], model(batch[0]), strict=True)
        ]


class Scripted(Classifier):
    """Its `val/score` follows a script. It keeps state, edits a weight, and may stop, or be interrupted once."""

    def __init__(self, scores=(), stop_at=None, interrupt=None, marker=None):
        super().__init__()
        self.scores, self.stop_at, self.interrupt, self.marker = scores, stop_at, interrupt, marker

    def losses(self, model, batch, run):
        if model.training:
            run.log({"steps": run.steps, "epoch": run.epoch, "rank": int(os.environ.get("RANK", 0))})
        return {"label": super().losses(model, batch)["label"] * (1 + run.state.get("total", 0) / 100)}

    def metrics(self, model, batch, run):
        self.step = run.step
        return super().metrics(model, batch)

    def summarize_metrics(self, totals):
        return {"score": float(self.scores[self.step - 1]) if self.scores else 0.0}

    def after_step(self, model, run):
        rank = int(os.environ.get("RANK", 0))
        run.state["total"] = run.state.get("total", 0) + run.step + 1000 * rank
        model[2].bias.mul_(0.5)
        run.log({"total": torch.tensor(run.state["total"]), "bias": model[2].bias.float().sum()})
        if run.step == self.stop_at and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            run.stop()
        if self.interrupt and run.step == self.interrupt[1] and rank == 0 and not Path(self.marker).exists():
            Path(self.marker).touch()
            os.kill(os.getpid(), getattr(signal, self.interrupt[0]))


class Towers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.left, self.right = tower(5, dropout), tower(5, dropout)
        self.temperature = nn.Parameter(torch.tensor([0.3]))


class Contrastive:
    """In-batch negatives, which a sample's place and label change too."""

    couples_samples = True

    def __init__(self, dropout=0.0):
        self.dropout = dropout

    def build_model(self):
        return Towers(self.dropout)

    def build_dataset(self, split):
        return points(split)

    def represent(self, model, batch):
        return model.left(batch[0]), model.right(batch[0].flip(1)), batch[1]

    def losses(self, model, batch):
        left, right, labels = batch
        logits = (left @ right.T).float() * model.temperature.exp() + (labels[:, None] == labels) / 4
        places = torch.arange(len(left), device=left.device)
        return {
            "match": functional.cross_entropy(logits, places, reduction="sum"),
            "order": (left.float().square().sum(1) * places / 10).sum(),
        }

    def metrics(self, model, batch):
        return {"label": batch[1].sum()}


def mean_loss(task, model, batch):
    sums = task.losses(model, task.represent(model, batch) if hasattr(task, "represent") else batch)
    return sum(sums.values()) / len(batch[0])


def oracle(task, steps, decay=0.0, sizes=None, momentum=0.0):
    """The model after each step, or with `decay` its average."""
    torch.manual_seed(0)
    model, data, order, models, position = task.build_model(), points("train"), Order(40, 0), [], 0
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1, momentum), copy.deepcopy(model)
    for size in sizes or [10] * steps:
        mean_loss(task, model, data[[order[position + offset].number for offset in range(size)]]).backward()
        position += size
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = decay * mean.data + (1 - decay) * weight.data
        models.append(copy.deepcopy(average))
    return models


@torch.no_grad()
def scores(model, prefix, *splits):
    batch = [torch.cat(column) for column in zip(*(points(split).tensors for split in splits), strict=True)]
    confusion = torch.zeros(CLASSES, CLASSES)
    for label, guess in zip(batch[1], model(batch[0]).argmax(1), strict=True):
        confusion[label, guess] += 1
    loss = mean_loss(Classifier(), model, batch).item()
    found = {"loss": loss, "loss/label": loss, "f1": macro_f1(confusion).item(), "seen": len(batch[0])}
    return {f"{prefix}/{name}": value for name, value in found.items()}
