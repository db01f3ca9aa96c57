"""A checkpoint leaves out the frozen weights that build_model gives again, and no others."""

import json
import os
from functools import cache

import pytest
import torch
from torch import nn

from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.train.saved import checkpoints_in
from tests.commands import assert_same_run, here, on, summary, weights
from tests.experiments import Classifier, command


class OnAFrozenBase(Classifier):
    def __init__(self, base, unrepeatable=False, frozen=True):
        super().__init__()
        self.base, self.unrepeatable, self.frozen = base, unrepeatable, frozen

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 150), nn.Linear(150, 150), nn.Linear(150, 3))
        model[1].weight.data = torch.load(self.base)
        model[:2].requires_grad_(not self.frozen)
        if self.unrepeatable:
            model[0].weight.data += int.from_bytes(os.urandom(2)) / 2**20
        return model

    def after_step(self, model, run):
        model[1].bias.mul_(0.5)


def left_out(folder):
    return set(Checkpoint(checkpoints_in(folder)[0]).values["left_out"])


@pytest.fixture
def base(tmp_path):
    torch.save(torch.randn(150, 150, generator=torch.Generator().manual_seed(1)) / 12, tmp_path / "base.pt")
    return tmp_path / "base.pt"


@pytest.mark.parametrize(
    "how", ["zero.stage=3", pytest.param("precision=bf16 half_weights=true", marks=pytest.mark.slow)]
)
def test_it_resumes_and_exports_whole_while_the_base_is_the_same(ranks, tmp_path, base, how):
    def train(name, steps, *words, **arguments):
        words = [
            *how.split(),
            *words,
            "trainer.log_every=1",
            "trainer.eval_every=1",
            f"trainer.steps={steps}",
        ]
        return on(ranks(2), *command(OnAFrozenBase, tmp_path / name, *words, base=base, **arguments))

    for name, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        train(name, steps).ok()
    assert left_out(tmp_path / "resumed") == {"0.weight", "0.bias", "1.weight"}
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    exported = weights(tmp_path / "whole")
    assert exported.keys() == OnAFrozenBase(base).build_model().state_dict().keys()
    assert torch.equal(exported["1.weight"], torch.load(base).to(exported["1.weight"].dtype))
    train("in-full", 1, f"init.path={tmp_path}/whole", frozen=False).ok()

    torch.save(torch.load(base).T.contiguous(), base)
    outcomes = (
        train("whole", 3),
        on(ranks(2), "eval", tmp_path / "whole"),
        here("export", tmp_path / "whole", tmp_path / "out"),
    )
    for outcome in outcomes:
        assert outcome.status == 2
        assert "another 1.weight" in outcome.output


def test_what_comes_out_otherwise_each_time_is_kept(ranks, tmp_path, base):
    words = command(OnAFrozenBase, tmp_path / "run", "trainer.steps=1", base=base, unrepeatable=True)
    on(ranks(2), *words).ok()
    assert left_out(tmp_path / "run") == {"0.bias", "1.weight"}


@cache
def backbone(folder):
    return nn.Sequential(nn.Linear(4, 150), nn.Linear(150, 150), nn.Linear(150, 9)).requires_grad_(False)


class OnASharedBackbone(Classifier):
    def __init__(self, folder, orthogonal):
        super().__init__()
        self.folder, self.orthogonal = folder, orthogonal

    def build_model(self):
        model = backbone(self.folder)
        model[2] = nn.Linear(150, 3)
        if self.orthogonal:
            nn.init.orthogonal_(model[1].weight)
        return model


@pytest.mark.parametrize("orthogonal", [False, True])
def test_the_second_build_leaves_the_model_alone_and_keeps_what_is_computed(ranks, tmp_path, orthogonal):
    words = command(
        OnASharedBackbone, tmp_path, "trainer.steps=4", "checkpoint.every=2", orthogonal=orthogonal
    )
    on(ranks(1), f"+task.folder={tmp_path}", *words).ok()
    assert bool(left_out(tmp_path)) != orthogonal
    ranks(1).run(forget_backbones)
    on(ranks(1), "eval", tmp_path).ok()
    assert (
        json.loads((tmp_path / "eval" / "val.json").read_text())["val/loss"] == summary(tmp_path)["val_loss"]
    )


def forget_backbones():
    backbone.cache_clear()
