"""A small task with samples of unequal length and two losses, which can be told to misbehave."""

import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hydraspeed.comm import algorithms


class Model(nn.Module):
    def __init__(self, dropout, batch_norm):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)
        )
        self.next_token = nn.Linear(8, 11)
        self.length = nn.Linear(8, 1)

    def forward(self, tokens):
        hidden = self.norm(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.next_token(hidden), self.length(hidden[:, 0])[:, 0]


class Sequences:
    def __init__(self, count, seed, noisy):
        generator = torch.Generator().manual_seed(seed)
        # Every seventh sample has no target, so that a micro-batch's count can be 0.
        lengths = [1 if index % 7 == 3 else 2 + index * 37 % 50 for index in range(count)]
        self.items = [torch.randint(1, 11, (length,), generator=generator) for length in lengths]
        self.noisy = noisy

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        noise = int(torch.randint(10, ())) + random.randrange(10) + np.random.randint(10) if self.noisy else 0
        return (self.items[index] + noise - 1) % 10 + 1


class Toy:
    """`fault` strikes in a training pass that meets every condition of `when`."""

    def __init__(
        self,
        samples=50,
        val_samples=7,
        dropout=0.0,
        batch_norm=False,
        noisy=False,
        fault=None,
        when=None,
        mb_per_sample=0,
        seconds=None,
        trace=None,
    ):
        self.sizes = {"train": samples, "val": val_samples}
        self.dropout, self.batch_norm, self.noisy = dropout, batch_norm, noisy
        self.fault, self.when = fault, when or {}
        self.mb_per_sample, self.seconds, self.trace = mb_per_sample, seconds, trace
        self.passes = 0

    def build_model(self):
        return Model(self.dropout, self.batch_norm)

    def build_dataset(self, split):
        return Sequences(self.sizes[split], len(split), self.noisy) if self.sizes[split] else None

    def collate(self, samples):
        return {"tokens": pad_sequence([*samples, torch.zeros(2, dtype=torch.long)], batch_first=True)[:-1]}

    def counts(self, batch):
        return {"token": int((batch["tokens"][:, 1:] > 0).sum())}

    def losses(self, model, batch):
        tokens = batch["tokens"]
        factor = self.misbehave(len(tokens)) if model.training and torch.is_grad_enabled() else 1
        logits, length = model(tokens)
        token = nn.functional.cross_entropy(
            logits[:, :-1].transpose(1, 2).float(), tokens[:, 1:], ignore_index=0, reduction="sum"
        )
        return {"token": token * factor, "length": (length.float() - (tokens > 0).sum(1) / 25).square().sum()}

    def metrics(self, model, batch):
        return {"even_start": (batch["tokens"][:, 0] % 2 == 0).sum()}

    def misbehave(self, size):
        self.passes += 1
        if self.trace:
            with Path(self.trace).open("a") as file:
                print(os.getpid(), os.environ["RANK"], size, file=file)
        if self.mb_per_sample:
            torch.ones(size * self.mb_per_sample << 18)
        if self.seconds is not None:
            time.sleep(self.seconds[0] + self.seconds[1] * size + self.seconds[2] * size**2)
        when = self.when
        if (
            self.fault is None
            or when.get("rank", int(os.environ.get("RANK", 0))) != int(os.environ.get("RANK", 0))
            or when.get("pass", self.passes) != self.passes
            or self.passes < when.get("from_pass", 0)
            or when.get("size", size) != size
            or size < when.get("from_size", 0)
            or ("armed" in when and not Path(when["armed"]).exists())
            or ("once" in when and Path(when["once"]).exists())
        ):
            return 1
        if "once" in when:
            Path(when["once"]).touch()
        return self.strike()

    def strike(self):
        match self.fault:
            case "poison":
                return float("nan")
            case "raise":
                raise KeyError("<script>a typo</script>")
            case "oom":
                torch.empty(1 << 60, dtype=torch.uint8)
            case "hog":
                self.hoard = torch.ones(1 << 29)
                time.sleep(60)
            case "oom_in_exchange":
                self.fault = None
                run_out_in_the_next_exchange()
            case "kill_worker":
                multiprocessing.active_children()[0].kill()
            case "chatter":
                print("a" * 5000)
            case "dawdle":
                time.sleep(0.15)
            case "hang":
                time.sleep(600)
            case name:
                os.kill(os.getpid(), getattr(signal, name))
        return 1


def run_out_in_the_next_exchange():
    def once(self, *args, **kwargs):
        algorithms.ScaledAlgorithm.reduce_scatter = original
        torch.empty(1 << 60, dtype=torch.uint8)

    original, algorithms.ScaledAlgorithm.reduce_scatter = algorithms.ScaledAlgorithm.reduce_scatter, once


class Rivals(Toy):
    """A third loss that pulls against the second, and a sparse embedding."""

    def build_model(self):
        model = super().build_model()
        model.embedding.sparse = True
        return model

    def losses(self, model, batch):
        return super().losses(model, batch) | {"shorter": model(batch["tokens"])[1].float().exp().sum()}


class Counted(Toy):
    """Also counts what `extra` names, and with `all_losses` the second loss."""

    def __init__(self, extra, all_losses, **arguments):
        super().__init__(**arguments)
        self.names = [extra, *["length"] * all_losses]

    def counts(self, batch):
        return super().counts(batch) | dict.fromkeys(self.names, 4 * len(batch["tokens"]))
