"""BatchNorm and batch.group_size give what one process of plain PyTorch gives, on any ranks."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from hydraspeed.data.order import Order
from tests.commands import metrics, on, summary, weights
from tests.experiments import Classifier, Contrastive, command, points, tower
from tests.train.test_split_check import Chosen


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("variance", torch.ones(6))

    def forward(self, inputs):
        return functional.batch_norm(inputs, self.mean, self.variance, training=self.training)


NORMS = {
    "plain": lambda: nn.BatchNorm1d(6),
    "cumulative": lambda: nn.BatchNorm1d(6, momentum=None, affine=False),
    "untracked": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "image": lambda: nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.BatchNorm2d(2), nn.Flatten()),
    "own": OwnNorm,
}


class Normed(Classifier):
    def __init__(self, norm="plain"):
        super().__init__()
        self.norm = norm

    def build_model(self):
        blocks = [nn.Sequential(nn.Linear(6, 6), NORMS[self.norm](), nn.Tanh()) for _ in range(2)]
        return nn.Sequential(nn.Linear(4, 6), nn.Sequential(*blocks), nn.Linear(6, 3))


class NormedTowers(Contrastive):
    def build_model(self):
        model = super().build_model()
        model.left = nn.Sequential(tower(5), nn.BatchNorm1d(5))
        return model


def oracle(task, size, group, steps=3):
    torch.manual_seed(0)
    model, data, order = task.build_model(), points("train"), Order(40, 0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        for positions in torch.arange(step * size, (step + 1) * size).split(group):
            batch = data[[order[int(each)].number for each in positions]]
            rows = task.represent(model, batch) if hasattr(task, "represent") else batch
            (sum(task.losses(model, rows).values()) / size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_like(folder, model, tolerance=2e-5):
    torch.testing.assert_close(weights(folder), model.state_dict(), rtol=tolerance, atol=tolerance)


def train(group, task, folder, words, **arguments):
    return on(group, *command(task, folder, "trainer.steps=3", *words.split(), **arguments))


@pytest.mark.parametrize(
    ("count", "norm", "words"),
    [
        (2, "plain", ""),
        (3, "image", "zero.stage=3 backward=recompute"),
        (3, "cumulative", "zero.stage=2 backward=retain_graph"),
        (2, "untracked", "zero.stage=1"),
        pytest.param(2, "plain", "compile=true", marks=pytest.mark.full),
    ],
)
def test_batch_norm_takes_the_whole_steps_statistics(ranks, tmp_path, count, norm, words):
    assert "Warning" not in train(ranks(count), Normed, tmp_path, words, norm=norm).ok().output
    assert_like(tmp_path, model := oracle(Normed(norm), 10, 10))
    with torch.no_grad():
        if norm != "untracked":
            loss = Normed().losses(model.eval(), points("val").tensors)["label"] / 11
            assert summary(tmp_path)["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_batch_norm_in_half_types_and_under_represent(ranks, tmp_path):
    for name, words in (("autocast", "precision=bf16"), ("half", "precision=bf16 half_weights=true")):
        train(ranks(2), Normed, tmp_path / name, words).ok()
        assert_like(tmp_path / name, oracle(Normed(), 10, 10), 0.02)
    train(ranks(3), NormedTowers, tmp_path / "towers", "").ok()
    assert_like(tmp_path / "towers", oracle(NormedTowers(), 10, 10))


def test_batch_norm_over_several_passes_or_tuned_is_refused(ranks, tmp_path):
    for words in ("batch.gas=2", "batch.mbs=auto"):
        outcome = train(ranks(2), Normed, tmp_path, words)
        assert outcome.status == 2
        assert "BatchNorm" in outcome.output
        assert "batch.group_size" in outcome.output
        assert not metrics(tmp_path)


@pytest.mark.parametrize(
    ("count", "norm", "words"),
    [
        (1, "plain", "batch.mbs=auto"),
        (2, "plain", "zero.stage=3 backward=recompute"),
        (2, "cumulative", ""),
        (3, "own", "zero.stage=2"),
        (3, "image", "batch.mbs=8"),
    ],
)
def test_groups_run_as_if_in_turn(ranks, tmp_path, count, norm, words):
    train(ranks(count), Normed, tmp_path, f"batch.size=14 batch.group_size=3 {words}", norm=norm).ok()
    assert_like(tmp_path, oracle(Normed(norm), 14, 3))


def test_represent_couples_the_samples_of_a_group(ranks, tmp_path):
    train(ranks(2), NormedTowers, tmp_path, "batch.group_size=4 trainer.eval_samples=8").ok()
    assert_like(tmp_path, oracle(NormedTowers(), 10, 4))


def test_what_a_group_draws_does_not_depend_on_its_rank(ranks, tmp_path):
    for count in (1, 3):
        train(ranks(count), Chosen, tmp_path / str(count), "batch.group_size=3", name="mixup").ok()
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "3"))
    on(ranks(2), "eval", tmp_path / "1").ok()
    scored = json.loads((tmp_path / "1" / "eval" / "val.json").read_text())["val/loss"]
    assert summary(tmp_path / "3")["val_loss"] == pytest.approx(scored, rel=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [("batch.mbs=2", "below batch.group_size"), ("batch.gas=1", "take 2 passes"), ("batch.size=2", "above")],
)
def test_a_split_that_does_not_fit_the_groups_is_refused(ranks, tmp_path, words, message):
    assert message in train(ranks(2), Normed, tmp_path, f"batch.group_size=3 {words}").output
