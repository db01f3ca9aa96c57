"""What is wrong with a task shows at the start."""

import os
from collections import defaultdict

import pytest
import torch
from torch.utils.data import default_collate

from tests.commands import metrics, on, run
from tests.experiments import Classifier, command, points


class InEvalMode(Classifier):
    def build_model(self):
        return super().build_model().eval()


class Masks(Classifier):
    def collate(self, samples):
        inputs, labels, _ = default_collate(samples)
        return inputs, labels.masked_fill(torch.rand(len(labels)) < 0.5, -100)

    def metrics(self, model, batch):
        return {"confusion": torch.eye(3)}


class Undeclared(Classifier):
    def represent(self, model, batch):
        return model(batch[0])


class Misspelt(Classifier):
    def colate(self, samples):
        return samples


class WithAHelper(Classifier):
    def count(self, batch):
        return len(batch[0])

    def losses(self, model, batch):
        assert self.count(batch)
        return super().losses(model, batch)


class NeedsAllSamples(Classifier):
    def summarize_metrics(self, totals):
        return {"ratio": 1 / (int(totals["confusion"].sum()) // 11)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "warning"),
    [
        (InEvalMode, "The layer 0 is trained, but is in eval mode"),
        (Masks, None),
        (WithAHelper, None),
        (NeedsAllSamples, None),
    ],
)
def test_warnings(ranks, tmp_path, task, warning):
    output = (
        on(ranks(2), *command(task, tmp_path, "trainer.steps=1", "batch.mbs=1", "zero.stage=3")).ok().output
    )
    assert output.count("Warning") == bool(warning), output
    assert (warning or "") in output


class Unlabelled(Classifier):
    def counts(self, batch):
        return {"label": 0}


class FaultInMetrics(Classifier):
    def metrics(self, model, batch):
        return {"right": batch[7]}


class Ragged(Classifier):
    def metrics(self, model, batch):
        return {"confusion": batch[1].bincount()}


class WithoutValidation(Classifier):
    def build_dataset(self, split):
        return points(split) if split == "train" else None


class Logs(Classifier):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def after_step(self, model, run):
        if self.what == "state":
            run.state["counts"] = defaultdict(lambda: 0)
        run.log({"text": {"text": "words"}, "taken": {"train/lr": 1.0}}.get(self.what, {}))


@pytest.mark.parametrize(
    ("task", "words", "message"),
    [
        (Unlabelled, "", "samples used of 'val'"),
        (Unlabelled, "trainer.eval_samples=0", "all 40 training samples"),
        (FaultInMetrics, "", "IndexError"),
        (Undeclared, "", "only with couples_samples = True"),
        (Misspelt, "", "has 'colate', which nothing calls. Did you mean 'collate'?"),
        (Ragged, "batch.mbs=1 trainer.eval_every=1", "Give it a fixed shape"),
        (Classifier, "trainer.monitor=f1", "Did you mean 'val/f1'?"),
        (Classifier, "trainer.monitor=train/loss", "no validation logs 'train/loss'"),
        (Classifier, "checkpoint.best=true trainer.eval_samples=0", "checkpoint.best needs validation"),
        (WithoutValidation, "trainer.patience=2", "trainer.patience needs validation"),
        (WithoutValidation, "trainer.monitor=val/loss", "trainer.monitor needs validation"),
        (Logs, "+task.what=state", "run.state cannot be saved"),
        (Logs, "+task.what=text", "must be one number"),
        (Logs, "+task.what=taken", "'train/lr', which is the trainer's"),
    ],
)
def test_refusals_come_before_anything_is_logged(ranks, tmp_path, task, words, message):
    outcome = on(ranks(2), *command(task, tmp_path, *words.split()))
    assert outcome.status == (1 if task is FaultInMetrics else 2)
    assert message in outcome.output
    assert not metrics(tmp_path)


@pytest.mark.parametrize("task", ["lm", "word2vec"])
def test_a_changed_text_of_the_same_length_is_refused(ranks, tmp_path, task):
    path, text = tmp_path / "text.txt", "one two! three four. " * 300
    words = [
        f"task={task}",
        "task.width=8",
        f"task.path={path}",
        "batch.size=2",
        "trainer.eval_samples=0",
        f"output_dir={tmp_path / 'run'}",
    ]
    path.write_text(text)
    on(ranks(1), *words, "trainer.steps=1").ok()
    path.write_text(text.replace("!", "~") if task == "lm" else text.replace("three", "one", 1))
    assert "the training data has changed" in on(ranks(1), *words, "trainer.steps=2").output
    path.write_bytes(text.encode("utf-16"))
    on(ranks(1), *words, "trainer.steps=2").ok()


class FromAFile(Classifier):
    def __init__(self, path, noisy):
        super().__init__()
        self.path, self.noisy = path, noisy

    def build_dataset(self, split):
        self.shift = torch.load(self.path)
        return self

    def __len__(self):
        return 40

    def __getitem__(self, index):
        inputs, *rest = points("train")[index]
        return inputs + self.shift[index] + self.noisy * int.from_bytes(os.urandom(2)) / 2**16, *rest


@pytest.mark.parametrize(("change", "noisy", "status"), [(0.1, 0, 2), (1e-7, 0, 0), (0.0, 1, 0)])
def test_a_users_data_may_be_rounded_or_random_but_not_changed(ranks, tmp_path, change, noisy, status):
    words = command(FromAFile, tmp_path / "run", path=tmp_path / "shift.pt", noisy=noisy)
    torch.save(torch.zeros(40), tmp_path / "shift.pt")
    on(ranks(2), *words, "trainer.steps=1").ok()
    torch.save(torch.full((40,), change), tmp_path / "shift.pt")
    assert on(ranks(2), *words, "trainer.steps=2").status == status


class OpensLazily(Classifier):
    def __init__(self):
        super().__init__()
        self.opened_by = None

    def build_dataset(self, split):
        return self

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid(), "A worker has inherited an open file."
        return points("train")[index]


@pytest.mark.slow
def test_workers_inherit_nothing_that_the_checks_or_the_tuner_have_opened(tmp_path):
    words = [
        "launch.ranks_per_node=1",
        "data.workers=2",
        "trainer.steps=2",
        "batch.mbs=auto",
        "autotune.min_mbs=10",
    ]
    assert "Done" in run(*command(OpensLazily, tmp_path, *words)).ok().output


class Stateful(Classifier):
    def __init__(self):
        super().__init__()
        self.generator, self.calls = torch.Generator().manual_seed(3), []

    def losses(self, model, batch, run):
        self.calls.append(torch.rand((), generator=self.generator).item())
        run.log({"first": self.calls[0], "calls": len(self.calls)})
        return super().losses(model, batch)

    def metrics(self, model, batch, run):
        assert run.state["ready"]
        return super().metrics(model, batch)

    def after_step(self, model, run):
        run.state["ready"] = True


def test_the_checks_leave_no_trace_and_wait_for_after_step(ranks, tmp_path):
    on(ranks(2), *command(Stateful, tmp_path, "trainer.steps=2")).ok()
    first = torch.rand((), generator=torch.Generator().manual_seed(3)).item()
    assert [(line["first"], line["calls"]) for line in metrics(tmp_path)] == [(first, 1), (first, 2)]
    outcome = on(ranks(2), *command(Stateful, tmp_path / "other", "trainer.monitor=calls"))
    assert "no validation logs 'calls'" in outcome.output
