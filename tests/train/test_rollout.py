"""Own tasks with `rollout` and `reference_outputs`, against plain PyTorch."""

import copy
import shutil

import pytest
import torch
from torch import nn

from hydraspeed.tasks.run import Run
from tests.commands import TOY, metrics, on, weights
from tests.covering import in_full

SGD = ["optim=sgd", "optim.lr=0.1", "optim.momentum=0", "optim.weight_decay=0", "backward.clip_norm=null"]
SGD += ["schedule=constant", "schedule.warmup_steps=0", "batch.size=6", "trainer.steps=3"]


class SelfTraining:
    """Each step sees all six samples. What it keeps, and how often, depends on the sample and the model."""

    def __init__(self, copies="one", fault=None):
        self.copies, self.fault = copies, fault

    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))

    def build_dataset(self, split):
        return list(enumerate(torch.arange(18.0).view(6, 3).sin()))[: 6 if split == "train" else 3]

    def rollout(self, model, samples, run):
        assert not torch.is_grad_enabled() and not model.training
        run.log({"number": sum(number for number, _ in samples) / len(samples)})
        made = []
        for number, inputs in samples:
            target = inputs
            for _ in range(1 + number):  # Each rank makes its own number of passes.
                target = model(target).tanh()
            count = {"one": 1, "several": number % 3, "one_in_all": number == 0}[self.copies]
            count *= self.fault != "idles" or run.step == 2
            made += [{"inputs": inputs, "target": target + run.step + each} for each in range(count)]
        if self.fault == "normalises":
            mean = sum(each["target"] for each in made) / len(made)
            made = [each | {"target": each["target"] - mean} for each in made]
        return made

    def losses(self, model, batch):
        errors = (model(batch["inputs"]) - batch["target"]).square()
        return {"loss": errors.mean() if self.fault == "mean" else errors.sum()}


class Anchored(SelfTraining):
    rollout = None

    def __init__(self, fixed=False):
        self.reference_is_fixed = fixed

    def reference_outputs(self, model, batch):
        return model(batch[1])

    def losses(self, model, batch, reference):
        outputs = model(batch[1])
        return {"loss": (outputs - 1).square().sum() + (outputs - reference).square().sum()}


def words(kind, folder, *more, **keys):
    task = [*TOY[:2], "task=bare", f"task._target_={__name__}.{kind.__name__}"]
    return [
        *task,
        *(f"+task.{key}={value}" for key, value in keys.items()),
        *SGD,
        f"output_dir={folder}",
        *more,
    ]


def oracle(task, start=None):
    model = task.build_model()
    model.load_state_dict(start or model.state_dict())
    first, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), 0.1)

    def loss(split, step):
        samples = task.build_dataset(split)
        if task.rollout:
            with torch.no_grad():
                samples = task.rollout(model.eval(), samples, Run(step))
        batch = torch.utils.data.default_collate(samples)
        return task.losses(model, batch, *([] if task.rollout else [first(batch[1])]))["loss"] / len(samples)

    for step in (1, 2, 3):
        optimizer.zero_grad()
        loss("train", step).backward()
        optimizer.step()
    return model.state_dict(), loss("val", 3).item()


@pytest.mark.covering(1)
@pytest.mark.parametrize("copies", ["one", "several", "one_in_all"])
@pytest.mark.parametrize("split", ["zero.stage=0", "zero.stage=2 batch.mbs=1", "zero.stage=3 batch.mbs=2"])
def test_a_rollout_gives_the_oracles_weights(ranks, tmp_path, copies, split):
    on(ranks(2), "train", *words(SelfTraining, tmp_path, *split.split(), copies=copies)).ok()
    expected, loss = oracle(SelfTraining(copies))
    torch.testing.assert_close(weights(tmp_path), expected)
    assert metrics(tmp_path)[-1]["val/loss"] == pytest.approx(loss, rel=1e-5)
    assert [line["number"] for line in metrics(tmp_path)] == [2.5] * 3


@pytest.mark.parametrize("stage", [3, *in_full(0, 2)])
def test_a_step_or_a_validation_that_is_left_no_sample_changes_nothing(ranks, tmp_path, stage):
    for steps in (2, 3):
        keys = f"zero.stage={stage}", f"trainer.steps={steps}"
        on(ranks(2), "train", *words(SelfTraining, tmp_path / str(steps), *keys, fault="idles")).ok()
    torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "3"), rtol=0, atol=0)
    assert [line["train/loss"] is None for line in metrics(tmp_path / "3")] == [True, False, True]
    assert metrics(tmp_path / "3")[-1]["val/loss"] is None


def test_a_mean_is_refused_before_the_first_update(ranks, tmp_path):
    outcome = on(ranks(2), "train", *words(SelfTraining, tmp_path, fault="mean"))
    assert outcome.status and "is a mean" in outcome.output and not metrics(tmp_path)


def test_a_misspelt_monitor_is_refused_before_the_first_update(ranks, tmp_path):
    outcome = on(ranks(2), "train", *words(SelfTraining, tmp_path, "trainer.monitor=val/los"))
    assert outcome.status and "no validation logs 'val/los'" in outcome.output and not metrics(tmp_path)


@pytest.mark.parametrize(("fault", "verdict"), [("null", "Verified"), ("normalises", "what rollout() makes")])
def test_verify_finds_a_rollout_that_depends_on_its_neighbours(ranks, tmp_path, fault, verdict):
    given = [each for each in words(SelfTraining, tmp_path, fault=fault) if "output_dir" not in each]
    assert verdict in on(ranks(2), "verify", *given).output


@pytest.mark.parametrize(("fixed", "stage"), [(False, 1), (True, 3), *in_full((True, 0), (False, 3))])
def test_the_reference_is_the_start_also_once_that_is_gone(ranks, tmp_path, fixed, stage):
    first, whole, parts = (tmp_path / name for name in ("first", "whole", "parts"))
    on(ranks(2), "train", *words(Anchored, first)).ok()
    start, more = weights(first), [f"init.path={first}", f"zero.stage={stage}", "batch.mbs=2"]
    on(ranks(2), "train", *words(Anchored, whole, *more, fixed=fixed)).ok()
    on(ranks(2), "train", *words(Anchored, parts, *more, "trainer.steps=1", fixed=fixed)).ok()
    shutil.rmtree(first)
    on(ranks(2), "train", *words(Anchored, parts, *more, fixed=fixed)).ok()
    expected, loss = oracle(Anchored(), start)
    torch.testing.assert_close(weights(whole), expected)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    assert f"{loss:.4g}"[:4] in on(ranks(2), "eval", parts).ok().output
    (parts / "reference" / "weights.safetensors").unlink()
    assert "its reference, and cannot be read" in on(ranks(2), "eval", parts).output
