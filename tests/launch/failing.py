"""A task with every method that one may have, any of which can be made to fail on one rank."""

import os
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from tests.commands import run, summary
from tests.experiments import Classifier, command, points

_calls = Counter()

# Each method, and the calls from which it fails: the first, one in the checks at the start, one in training.
FAILURES = [
    *((method, 1) for method in ("__init__", "build_model", "parameter_groups", "blocks", "sample")),
    *((method, call) for method in ("build_dataset", "after_step", "predict") for call in (1, 2)),
    *(("__len__", call) for call in (1, 3)),
    *((method, call) for method in ("metrics", "summarize_metrics") for call in (1, 3)),
    *((method, call) for method in ("losses", "represent", "collate", "counts") for call in (1, 4, 12)),
    *(("__getitem__", call) for call in (1, 4, 40)),
]


class Failing(Classifier):
    def __init__(self, method, call, rank, error="KeyError", all_reduces=False):
        super().__init__()
        self.method, self.call, self.rank, self.error = method, call, rank, error
        self.all_reduces, self.couples_samples = all_reduces, method == "represent"
        self.strike("__init__")

    def strike(self, method):
        _calls[method] += 1
        if (method, self.rank) == (self.method, int(os.environ.get("RANK", -1))) and _calls[
            method
        ] >= self.call:
            raise {"KeyError": KeyError, "ValueError": ValueError}[self.error](f"a fault in {method}")

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if name.startswith("__") or name not in dict(FAILURES):
            return found

        def method(*arguments):
            self.strike(name)
            return found(*arguments)

        return method

    def build_dataset(self, split):
        return self

    def __len__(self):
        self.strike("__len__")
        return 11

    def __getitem__(self, index):
        self.strike("__getitem__")
        return points("val")[index]

    def collate(self, samples):
        return default_collate(samples)

    def counts(self, batch):
        return {"label": len(batch[0])}

    def represent(self, model, batch):
        return batch[0] + model(batch[0]).sum(1, keepdim=True), batch[1]

    def losses(self, model, batch):
        if self.all_reduces:
            dist.all_reduce(torch.zeros(1))
        return super().losses(model, batch)

    def parameter_groups(self, model):
        return model.parameters()

    def blocks(self, model):
        return model[1]

    def after_step(self, model, run):
        pass

    def sample(self, model):
        return model(torch.zeros(1, 4))


def assert_ends_with_the_error(folder, *words, clocks=(), **task):
    """A hang would be found too, after 30 s, and reported as one."""
    words = [*words, "launch.timeout_s=30", "launch.max_restarts=0"]
    training = ["trainer.steps=12", "trainer.eval_every=4"]
    outcome = run(*command(Failing, folder, *words, *training, **task), clocks=clocks)
    if task["method"] == "predict":
        outcome.ok()
        outcome = run("eval", folder, *words, "batch.mbs=2")
    assert outcome.status == 1, outcome.output
    assert f"Rank {task['rank']} failed: " in outcome.output, outcome.output
    assert f"a fault in {task['method']}" in outcome.output
    assert task["method"] == "predict" or summary(folder)["status"] == "failed"
