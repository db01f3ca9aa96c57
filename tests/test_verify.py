"""`verify` raises no false alarm, and names each seeded fault."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.commands import ROOT, TOY, here, on, run
from tests.experiments import Classifier, Contrastive, command, tower

LM = ["task.layers=1", "task.width=16", "task.context=8", "task.dropout=0.2", "batch.size=6"]
TASKS = {
    "toy": [*TOY, "task.dropout=0.3"],
    "lm": LM,
    "word2vec": ["task=word2vec", "task.width=4", "batch.size=6"],
    "spirals": ["--config-dir", "conf", "experiment=spirals"],
    "classifier": ["--config-dir", "conf", "experiment=classifier"],
    "two_towers": ["--config-dir", "conf", "experiment=two_towers", "batch.size=12"],
}
WAYS = [
    "zero.stage=0 comm=int8",
    "zero.stage=1 comm=fp32 backward=pcgrad",
    "zero.stage=2 precision=bf16 half_weights=true",
    "zero.stage=3 precision=fp16",
]
QUICK = {("toy", 1), ("lm", 2), ("word2vec", 0), ("two_towers", 3)}


@pytest.mark.covering(1)
@pytest.mark.parametrize(
    ("task", "way"),
    [
        pytest.param(task, way, marks=[pytest.mark.slow] * ((task, number) not in QUICK))
        for task in TASKS
        for number, way in enumerate(WAYS)
    ],
)
def test_no_false_alarm(ranks, task, way):
    def work():
        with contextlib.chdir(ROOT / "examples" / ("own_task" if task == "spirals" else "experiment")):
            return here(
                "verify", *TASKS[task], *way.split(), "batch.mbs=2" if task != "spirals" else "batch.gas=2"
            )

    output = ranks(2).run(work)[0].ok().output
    assert "Verified" in output and "Warning" not in output


class Means(Classifier):
    def losses(self, model, batch):
        return {"label": functional.cross_entropy(model(batch[0]), batch[1])}


class NoisySums(Classifier):
    def losses(self, model, batch):
        return {"noise": (model(batch[0]) - 3 * torch.randn(len(batch[0]), 3)).square().sum()}


class WithBatchNorm(Classifier):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), tower(3))


class CountsBatches(Classifier):
    def counts(self, batch):
        return {"label": 1}


class InBatchNegatives(Classifier):
    def losses(self, model, batch):
        rows = model(batch[0])
        return {"match": functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)), reduction="sum")}


class RoundsBadly(Classifier):
    """In bf16 only, and only where an engine has given it half weights."""

    def losses(self, model, batch):
        return {
            "label": super().losses(model, batch)["label"]
            * (2 if model[0].weight.dtype == torch.bfloat16 else 1)
        }


class Forgetful(torch.optim.SGD):
    """Its step depends on state that it keeps outside itself."""

    calls = 0

    def step(self):
        Forgetful.calls += 1
        for _ in range(1 + Forgetful.calls % 2):
            super().step()


@pytest.mark.parametrize(
    ("size", "task", "words", "expected"),
    [
        (1, Means, "batch.mbs=3", ["gradient of 0.weight", "by batch.mbs=3. ", "a mean in place of a sum"]),
        (2, Means, "precision=bf16 comm=int8", ["by the 2 ranks", "a mean in place of a sum"]),
        (2, CountsBatches, "batch.gas=2", ["batch.mbs=3, and also", "counts do not add up"]),
        (1, InBatchNegatives, "batch.gas=2", ["in-batch negatives"]),
        (2, RoundsBadly, "precision=bf16 half_weights=true zero.stage=1", ["The cause is half_weights"]),
        (1, Classifier, "optim._target_=tests.test_verify.Forgetful", ["the update of 0.weight"]),
    ],
)
def test_a_fault_is_found_and_named(ranks, tmp_path, size, task, words, expected):
    outcome = on(ranks(size), "verify", *command(task, tmp_path / "run", *words.split()))
    assert outcome.status == 1, outcome.output
    assert [each for each in expected if each not in outcome.output] == [], outcome.output


def test_batch_norm_agrees_over_ranks_and_in_groups(ranks, tmp_path):
    for words in ("zero.stage=3", "batch.group_size=3"):
        on(ranks(2), "verify", *command(WithBatchNorm, tmp_path, words, "batch.size=12")).ok()


def test_a_tasks_own_noise_is_no_fault(ranks, tmp_path):
    assert (
        "was not checked" in on(ranks(2), "verify", *command(NoisySums, tmp_path, "batch.gas=2")).ok().output
    )


@pytest.mark.slow
def test_it_launches_its_own_ranks_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    run(
        "verify",
        *command(Contrastive, tmp_path / "run", "batch.mbs=auto", dropout=0.5),
        cwd=tmp_path,
        env={"TMPDIR": str(scratch)},
    ).ok()
    assert (list(tmp_path.iterdir()), list(scratch.glob(".verify*"))) == ([scratch], [])
