"""compute_metrics, trainer.eval_first, and what the terminal shows of a validation."""

import json

import pytest
import torch
from torch import nn

from tests.commands import TOY, here, lines, metrics, on, summary, weights

SIZES = {"train": 16, "val": 23}


def auc(scores, labels):
    pairs = [
        (a, b)
        for a, is_a in zip(scores, labels, strict=True)
        for b, is_b in zip(scores, labels, strict=True)
        if is_a > is_b
    ]
    return sum(bool(a > b) for a, b in pairs) / len(pairs)


def points(count):
    values = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return [(number, each, float(number > 4 and each[0] > 0)) for number, each in enumerate(values)]


class Ranker:
    """Its first validation samples are all of one class, on which an AUC fails."""

    def __init__(self, named=False):
        self.named = named

    def build_model(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)), nn.Linear(3, 1))

    def build_dataset(self, split):
        samples = points(SIZES[split])
        return {"a": samples[:12], "b": samples[12:]} if self.named and split == "val" else samples

    def losses(self, model, batch):
        return {"fit": (model(batch[1])[:, 0] - batch[2]).square().sum()}

    def predict(self, model, batch):
        # As in generating, ranks make other numbers of passes.
        scores = [model(batch[1]) for _ in range(1 + int(batch[0][0]) % 3)][-1]
        return [
            {"n": int(n), "score": score, "label": int(label)}
            for n, score, label in zip(batch[0], scores[:, 0], batch[2], strict=True)
        ]

    def compute_metrics(self, predictions):
        numbers = [each.pop("n") for each in predictions]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        return {
            "auc": auc(*([each[key] for each in predictions] for key in ("score", "label"))),
            "n": len(numbers),
        }


class Blind(Ranker):
    predict = None


def task(name="Ranker"):
    return [*TOY[:2], "task=bare", f"task._target_={__name__}.{name}", "trainer.steps=3", "batch.size=5"]


def plain_auc(folder, part=slice(None)):
    (model := Ranker().build_model()).load_state_dict(weights(folder))
    _, values, labels = zip(*points(SIZES["val"])[part], strict=True)
    return auc(model(torch.stack(values))[:, 0].tolist(), labels)


@pytest.mark.parametrize(("size", "how"), [(2, "batch.mbs=1"), (3, "zero.stage=3")])
def test_it_gets_the_whole_set_in_order_on_any_ranks(ranks, tmp_path, size, how):
    words = [*task(), how, "trainer.monitor=val/auc", "trainer.monitor_mode=max", f"output_dir={tmp_path}"]
    assert "val/n 23" in on(ranks(size), *words).ok().output
    assert summary(tmp_path)["best_value"] == metrics(tmp_path)[-1]["val/auc"] == plain_auc(tmp_path)
    on(ranks(2), "eval", tmp_path).ok()
    assert json.loads((tmp_path / "eval/val.json").read_text())["val/auc"] == plain_auc(tmp_path)
    assert [each["n"] for each in lines(tmp_path / "eval/val.predictions.jsonl")] == list(range(23))


def test_named_sets_are_scored_together_and_apart(gpus, tmp_path):
    output = on(gpus(2), *task(), "+task.named=true", f"output_dir={tmp_path}").ok().output
    last = metrics(tmp_path)[-1]
    assert (last["val/auc"], last["val/b/auc"]) == (plain_auc(tmp_path), plain_auc(tmp_path, slice(12, None)))
    assert all(f"val/{name} " in output for name in ("auc", "a/auc", "b/loss", "b/n"))


def test_without_predict_it_is_refused(tmp_path):
    outcome = here(*task("Blind"), "launch=debug", f"output_dir={tmp_path}")
    assert (outcome.status, "no predict(" in outcome.output) == (2, True)


def test_eval_first_logs_step_0_once_and_changes_nothing_else(tmp_path):
    """Each validation changes this task's loss. Step 0 has the highest, which would be the best."""
    words = [*TOY[:2], "task=bare", "task._target_=tests.search.test_search.Trial", "launch=debug"]
    words += ["trainer.steps=3", "trainer.eval_every=1", "trainer.monitor_mode=max", "checkpoint.best=true"]
    here(*words, f"output_dir={tmp_path}/plain").ok()
    first = [*words, "trainer.eval_first=true", f"output_dir={tmp_path}/first"]
    assert "step 0/3  val loss" in here(*first).ok().output
    zero, *rest = metrics(tmp_path / "first")
    assert (zero["step"], zero["val/loss"] > rest[0]["val/loss"]) == (0, True)
    assert [each["val/loss"] for each in rest] == [each["val/loss"] for each in metrics(tmp_path / "plain")]
    assert summary(tmp_path / "first")["best_step"] == 1
    here(*first, "trainer.steps=4").ok()
    assert [each["step"] for each in metrics(tmp_path / "first")] == [0, 1, 2, 3, 4]


def test_a_run_that_starts_again_has_one_step_0(tmp_path):
    words = [*TOY, "launch=debug", "trainer.eval_first=true", "task.fault=raise", f"output_dir={tmp_path}"]
    assert [here(*words).status for _ in range(2)] == [1, 1]
    assert [each["step"] for each in metrics(tmp_path)] == [0]
    assert "trainer.eval_first needs validation" in here(*words, "trainer.eval_samples=0").output
