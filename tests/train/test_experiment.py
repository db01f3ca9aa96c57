"""Scores, the moving average and predictions are those of one process, however the work is split."""

import json

import pytest
import torch

from tests.commands import here, lines, metrics, on, snapshot, summary, weights
from tests.covering import in_full
from tests.experiments import Classifier, command, oracle, points, scores

QUICK = [(1, 0), (2, 2), (3, 0), (3, 3)]
every_split = pytest.mark.parametrize(
    ("size", "stage"),
    [
        pytest.param(size, stage, marks=[pytest.mark.slow] * ((size, stage) not in QUICK))
        for size in (1, 2, 3)
        for stage in (0, 1, 2, 3)
    ],
)


def result(folder, split):
    return json.loads((folder / "eval" / f"{split}.json").read_text())


def assert_predictions(folder, split, model, *sets):
    found = lines(folder / "eval" / f"{split}.predictions.jsonl")
    assert [line["index"] for line in found] == [index for each in sets for index in range(len(points(each)))]
    expected = torch.cat([model(points(each).tensors[0]) for each in sets])
    torch.testing.assert_close(torch.tensor([line["logits"] for line in found]), expected)


@pytest.mark.covering(1)
@every_split
def test_f1_the_average_and_predictions_are_the_oracles(ranks, tmp_path, size, stage):
    how = [f"zero.stage={stage}", "batch.mbs=2"]
    settings = ["trainer.steps=6", "trainer.eval_every=2", "ema.decay=0.7", "checkpoint.every=2"]
    on(ranks(size), *command(Classifier, tmp_path, *settings, *how, named=True)).ok()
    models = oracle(Classifier(), 6, decay=0.7)

    def expected(step, split):
        model = models[step - 1]
        parts = scores(model, f"{split}/near", split) | scores(model, f"{split}/far", "other")
        return scores(model, split, split, "other") | parts

    for line in metrics(tmp_path)[1:]:
        found = {name: value for name, value in line.items() if name.startswith("val/")}
        assert found == pytest.approx(expected(line["step"], "val"), rel=1e-5)
    assert summary(tmp_path)["metrics"] == found
    torch.testing.assert_close(weights(tmp_path), models[-1].state_dict())

    # On other ranks, and at another stage, than it was trained on.
    other = ranks(size % 3 + 1)
    on(
        other,
        "eval",
        tmp_path,
        "--split",
        "test",
        "--checkpoint",
        "4",
        f"zero.stage={3 - stage}",
        "batch.mbs=3",
    ).ok()
    assert result(tmp_path, "test") == pytest.approx({"format": 2, "step": 4} | expected(4, "test"), rel=1e-5)
    assert_predictions(tmp_path, "test", models[3], "test", "other")


@pytest.mark.parametrize(
    "how",
    [
        "zero.stage=0 comm=fp16",
        "zero.stage=2 precision=bf16 half_weights=true",
        pytest.param("zero.stage=3 precision=bf16 half_weights=true", marks=pytest.mark.slow),
        *in_full(
            "zero.stage=0 precision=bf16 half_weights=true",
            "zero.stage=1 zero.offload=cpu",
            "zero.stage=3 zero.offload=cpu",
            "zero.stage=2 optim._target_=torch.optim.Adafactor ~optim.momentum ~optim.nesterov",
        ),
    ],
)
def test_the_average_is_of_the_unrounded_weights_and_leaves_training_alone(ranks, tmp_path, how):
    common = [*how.split(), "trainer.steps=3", "checkpoint.every=1", "checkpoint.keep=null"]
    on(ranks(2), *command(Classifier, tmp_path / "plain", *common)).ok()
    on(
        ranks(2), *command(Classifier, tmp_path / "ema", *common, "ema.decay=0.5", "trainer.eval_every=1")
    ).ok()
    average = oracle(Classifier(), 1, decay=1.0)[0].state_dict()
    for step in "123":
        trained = weights(tmp_path / "plain", "--checkpoint", step)
        average = {name: (each + trained[name]) / 2 for name, each in average.items()}
    torch.testing.assert_close(weights(tmp_path / "ema"), average, rtol=1e-6, atol=1e-7)
    assert metrics(tmp_path / "ema")[-1]["train/loss"] == metrics(tmp_path / "plain")[-1]["train/loss"]


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    on(ranks(2), *command(Classifier, folder, "trainer.steps=3", "trainer.eval_samples=4")).ok()
    return folder


@pytest.mark.slow
def test_eval_launches_its_own_ranks_scores_the_whole_split_and_leaves_the_run_alone(trained):
    def run_files():
        return {
            path: data
            for path, data in snapshot(trained).items()
            if "eval" not in path.parts and path.suffix != ".html"
        }

    before, model = run_files(), oracle(Classifier(), 3)[-1]
    output = here("eval", trained).ok().output
    assert result(trained, "val") == pytest.approx({"format": 2, "step": 3} | scores(model, "val", "val"))
    assert "val/f1" in output
    assert "Scores from eval" in (trained / "report.html").read_text()
    assert_predictions(trained, "val", model, "val")
    assert run_files() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--split ../up", "cannot be part of a file's name"),
        ("--split nowhere", "There is no split nowhere"),
        ("--checkpoint 2", "no checkpoint of step 2, only of 3"),
        ("--checkpoint first", "must be last, best or a step"),
        ("optim.lr=1", "optim.lr would change what the run computes"),
        ("batch.size=4", "batch.size would change"),
        ("ema.decay=0.5", "ema.decay would change"),
        ("trainer.steps=9", "trainer.steps has no effect on eval"),
        ("zero.stag=1", "Did you mean 'zero.stage'"),
        ("task.val_path=more.txt", "takes no such argument"),
        ("-m batch.mbs=1,2", "eval does not take this flag"),
    ],
)
def test_eval_refuses(trained, ranks, words, message):
    outcome = on(ranks(2), "eval", trained, *words.split())
    assert (outcome.status, message in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize("name", ["test.json", "test.predictions.jsonl"])
def test_eval_replaces_its_own_results_and_no_others(trained, ranks, name):
    for _ in range(2):
        on(ranks(2), "eval", trained, "--split", "test").ok()
    (trained / "eval" / name).write_text('{"mine": 1}\n')
    assert "is in the way" in on(ranks(2), "eval", trained, "--split", "test").output
    assert (trained / "eval" / name).read_text() == '{"mine": 1}\n'
    (trained / "eval" / name).unlink()


class Careless(Classifier):
    """Answers any split with `val`, and has the fault that it is given."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def build_dataset(self, split):
        return points("train" if split == "train" else "val")

    def predict(self, model, batch):
        good = [float("nan"), "two\nlines"] * len(batch[0])
        return {"short": good[:1], "object": [object()] * len(batch[0])}.get(
            self.fault, good[: len(batch[0])]
        )


@pytest.mark.parametrize(
    ("fault", "split", "status", "message"),
    [
        ("null", "val", 0, "Wrote"),
        ("null", "test", 2, "gives the same samples as build_dataset('val')"),
        ("short", "val", 2, "not one for each"),
        ("object", "val", 2, "must return JSON values"),
    ],
)
def test_a_careless_task_is_told(ranks, tmp_path, fault, split, status, message):
    on(ranks(1), *command(Careless, tmp_path, "trainer.steps=1", fault=fault)).ok()
    outcome = on(ranks(1), "eval", tmp_path, "--split", split)
    assert (outcome.status, message in outcome.output) == (status, True), outcome.output
    assert lines(tmp_path / "eval" / f"{split}.predictions.jsonl")[:2] == (
        [] if status else [None, "two\nlines"]
    )


def test_a_built_in_task_refuses_a_split_that_it_lacks(ranks, tmp_path):
    on(ranks(1), "task=word2vec", "trainer.steps=1", "trainer.eval_samples=1", f"output_dir={tmp_path}").ok()
    assert "has no split 'test'" in on(ranks(1), "eval", tmp_path, "--split", "test").output


class WithoutTestLabels(Classifier):
    def build_dataset(self, split):
        data = points(split)
        data.tensors[1].masked_fill_(torch.tensor(split == "test"), -100)
        return data

    def counts(self, batch):
        return {"label": (batch[1] >= 0).sum()}


def test_a_split_without_labels_gets_predictions_and_no_score(ranks, tmp_path):
    on(ranks(2), *command(WithoutTestLabels, tmp_path, "trainer.steps=1")).ok()
    assert "only predictions" in on(ranks(2), "eval", tmp_path, "--split", "test").ok().output
    assert result(tmp_path, "test") == {"format": 2, "step": 1}
    assert_predictions(tmp_path, "test", oracle(Classifier(), 1)[0], "test")
    again = on(ranks(2), *command(WithoutTestLabels, tmp_path, "trainer.steps=1", "trainer.monitor=val/f1"))
    assert "needs further steps" in again.output
