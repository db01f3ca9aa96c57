"""With `represent`, any split gives the gradient of a loss over the whole batch."""

import pytest
import torch

from tests.commands import metrics, on, summary, weights
from tests.experiments import Contrastive, command, mean_loss, oracle, points
from tests.train.test_experiment import every_split


def assert_matches_the_oracle(folder, **tolerance):
    model = oracle(Contrastive(), 3)[-1]
    assert abs(model.temperature - 0.3) > 1e-4
    torch.testing.assert_close(weights(folder), model.state_dict(), **tolerance)
    return model


@pytest.mark.covering(2)
@every_split
@pytest.mark.parametrize(
    "split", ["batch.gas=1", "batch.mbs=1", pytest.param("batch.gas=6", marks=pytest.mark.slow)]
)
def test_updates_and_validation_are_the_oracles(ranks, tmp_path, size, stage, split):
    output = (
        on(ranks(size), *command(Contrastive, tmp_path, "trainer.steps=3", split, f"zero.stage={stage}"))
        .ok()
        .output
    )
    model, held_out = assert_matches_the_oracle(tmp_path), points("val")
    groups = 10 * mean_loss(Contrastive(), model, held_out[:10]) + mean_loss(
        Contrastive(), model, held_out[10:]
    )
    last = metrics(tmp_path)[-1]
    assert last["val/loss"] == pytest.approx(groups.item() / 11, rel=1e-5)
    assert last["val/label"] == pytest.approx(held_out.tensors[1].sum().item() / 11)
    assert "depends on how" not in output


@pytest.mark.covering(1)
@pytest.mark.parametrize("stage", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (2, 3))])
@pytest.mark.parametrize("option", ["backward=retain_graph", "backward=recompute", "precision=fp16"])
def test_with_other_options(ranks, tmp_path, stage, option):
    on(
        ranks(2),
        *command(Contrastive, tmp_path, "trainer.steps=3", "batch.mbs=2", option, f"zero.stage={stage}"),
    ).ok()
    assert summary(tmp_path)["skipped_steps"] == 0
    assert_matches_the_oracle(tmp_path, **({"rtol": 0, "atol": 3e-4} if "fp16" in option else {}))


def test_pcgrad_gets_each_losss_whole_gradient(ranks, tmp_path):
    for size, mbs in ((1, 10), (3, 2)):
        on(
            ranks(size),
            *command(
                Contrastive, tmp_path / str(size), "trainer.steps=3", f"batch.mbs={mbs}", "backward=pcgrad"
            ),
        ).ok()
    torch.testing.assert_close(weights(tmp_path / "3"), weights(tmp_path / "1"))


class InHalves(Contrastive):
    """Draws the dropout masks that two micro-batches do, but keeps both graphs."""

    def represent(self, model, batch):
        halves = zip(*(each.chunk(2) for each in batch), strict=True)
        rows = [Contrastive.represent(self, model, half) for half in halves]
        return tuple(map(torch.cat, zip(*rows, strict=True)))


def test_dropout_is_replayed(ranks, tmp_path):
    for task, gas in ((Contrastive, 2), (InHalves, 1)):
        on(
            ranks(1), *command(task, tmp_path / str(gas), "trainer.steps=3", f"batch.gas={gas}", dropout=0.4)
        ).ok()
    torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "1"))


class Faulty(Contrastive):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.generator = fault, torch.Generator()

    def represent(self, model, batch):
        left, right, labels = super().represent(model, batch)
        if self.fault == "generator":
            return left + torch.rand(5, generator=self.generator), right, labels
        return (
            left.sum(0) if self.fault == "rows" else left,
            right,
            labels,
            torch.zeros(len(labels), len(labels)),
        )

    def losses(self, model, batch):
        return super().losses(model, batch[:3])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("generator", "gave other rows when a micro-batch ran again"),
        ("rows", "one row for each sample"),
        ("ragged", "one shape and type"),
    ],
)
def test_what_cannot_be_exact_is_refused(ranks, tmp_path, fault, message):
    outcome = on(ranks(1), *command(Faulty, tmp_path, "batch.gas=3", fault=fault))
    assert (outcome.status, message in outcome.output) == (2, True), outcome.output


@pytest.mark.slow
def test_the_tuner_may_choose_its_size(ranks, tmp_path):
    assert (
        "Warning"
        not in on(
            ranks(2),
            *command(Contrastive, tmp_path, "trainer.steps=3", "batch.mbs=auto", "autotune.max_mbs=2"),
        )
        .ok()
        .output
    )
    assert_matches_the_oracle(tmp_path)
