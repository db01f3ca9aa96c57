"""What the user leaves out suits the run, and on resuming stays as it was."""

import shutil

import pytest
import torch
import transformers
import yaml
from torch import nn

from hydraspeed.cli.arguments import CONF
from hydraspeed.stored import flatten
from hydraspeed.tasks.notices import notices
from hydraspeed.train.defaults import KEPT
from hydraspeed.train.saved import saved_steps
from tests.commands import TOY, here, lines, metrics, on, snapshot, summary
from tests.experiments import Classifier, Scripted, command, points
from tests.tasks.tiny_models import save_model, write_chats


def stored(folder, key):
    return dict(flatten(yaml.safe_load((folder / "config.yaml").read_text())))[key]


def test_the_kept_keys_have_the_configs_defaults():
    assert KEPT.items() <= dict(flatten(yaml.safe_load((CONF / "config.yaml").read_text()))).items()


def test_a_resume_that_forgets_a_key_deletes_nothing(ranks, tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "few.yaml").write_text("# @package _global_\ncheckpoint: {keep: 1}\n")
    words = ["--config-dir", tmp_path / "conf", "experiment=few", "task.width=8", "checkpoint.every=1"]
    words += ["batch.size=2", "trainer.eval_samples=0", f"output_dir={tmp_path}/run"]
    on(ranks(2), *words, "checkpoint.keep=null", "trainer.steps=3").ok()
    assert "checkpoint.keep stays null" in on(ranks(2), *words, "trainer.steps=4").ok().output
    assert list(saved_steps(tmp_path / "run")) == [4, 3, 2, 1]
    on(ranks(2), *words, "trainer.steps=5", "checkpoint.keep=2").ok()
    assert list(saved_steps(tmp_path / "run")) == [5, 4]


def test_a_resume_that_forgets_the_monitor_keeps_the_best(ranks, tmp_path):
    words = command(Scripted, tmp_path, "trainer.eval_every=1", "checkpoint.every=1", scores=[1, 9, 2, 3, 4])
    best = ["trainer.monitor=val/score", "trainer.monitor_mode=max", "checkpoint.best=true"]
    on(ranks(2), *words, *best, "trainer.steps=3").ok()
    on(ranks(2), *words, best[0], "trainer.steps=4").ok()
    on(ranks(2), *words, "trainer.steps=5").ok()
    assert list(saved_steps(tmp_path)) == [5, 4, 2]
    assert summary(tmp_path)["best_step"] == 2


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ("", 2e-5),
        ("task.lora.rank=2", 2e-4),
        pytest.param("task.from_scratch=true", 3e-3, marks=pytest.mark.slow),
        pytest.param("optim.lr=3e-3", 3e-3, marks=pytest.mark.slow),
    ],
)
def test_pretrained_weights_get_a_rate_that_suits_them(ranks, tmp_path, words, rate):
    base, path, run = save_model(tmp_path / "base"), write_chats(tmp_path / "chats.jsonl"), tmp_path / "run"
    words = f"task=hf_lm task.model={base} task.path={path} batch.size=2 schedule=constant output_dir={run} {words}"
    for steps in (1, 2):
        assert f"lr {rate:g} with AdamW" in on(ranks(1), *words.split(), f"trainer.steps={steps}").ok().output
    assert [line["train/lr"] for line in metrics(run)] == [rate, rate] == [stored(run, "optim.lr")] * 2


class OnABody(Classifier):
    def __init__(self, base, how):
        super().__init__()
        self.base, self.how = base, how

    def build_model(self):
        body = transformers.AutoModel.from_pretrained(self.base, dtype=torch.float32)
        body = transformers.AutoModel.from_config(body.config) if self.how == "random" else body
        body.requires_grad_(self.how != "frozen")
        return nn.ModuleDict({"body": body, "head": nn.Linear(16, 3)}).train()

    def losses(self, model, batch):
        return {"it": model.head(model.body(batch[2][:, None]).last_hidden_state).square().sum()}

    metrics = summarize_metrics = None


@pytest.mark.slow
@pytest.mark.parametrize(("how", "rate"), [("loaded", 2e-5), ("random", 0.1), ("frozen", 0.1)])
def test_so_does_an_own_task(ranks, tmp_path, how, rate):
    words = command(OnABody, tmp_path / "run", "trainer.steps=1", base=save_model(tmp_path / "base"), how=how)
    on(ranks(1), *words).ok()
    assert metrics(tmp_path / "run")[0]["train/lr"] == rate


def test_the_default_warm_up_fits_the_run_and_stays(ranks, tmp_path):
    words = [*TOY, "trainer.log_every=1", f"output_dir={tmp_path}"]
    on(ranks(1), *words, "trainer.steps=10").ok()
    assert [line["train/lr"] for line in metrics(tmp_path)[:2]] == [1.5e-3, 3e-3]
    on(ranks(1), *words, "trainer.steps=15").ok()
    assert stored(tmp_path, "schedule.warmup_steps") == 2


class InGroups(Classifier):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def parameter_groups(self, model):
        return [
            {"params": model[0].parameters(), **self.first},
            {"params": model[1:].parameters(), **self.second},
        ]


@pytest.mark.parametrize(
    ("first", "second", "words", "said"),
    [
        ("{lr_scale:0.25}", "{}", "optim.lr=0.4", "lr 0.1 to 0.4 with SGD"),
        ("{lr:0.2}", "{lr:0.3}", "seed=0", "lr 0.2 to 0.3 with SGD"),
        ("{lr:0.2}", "{lr:0.3}", "optim.lr=0.1", "optim.lr would have no effect"),
        ("{lr:0.2,lr_scale:2}", "{}", "seed=0", "no lr of its own"),
    ],
)
def test_rates_of_parameter_groups(ranks, tmp_path, first, second, words, said):
    outcome = on(ranks(2), *command(InGroups, tmp_path, "trainer.steps=1", words, first=first, second=second))
    assert said in outcome.output
    assert outcome.status == (0 if said.startswith("lr") else 2)


class FromFiles(Classifier):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def build_dataset(self, split):
        notices().counts["cut_samples"] = 7
        samples = points(split)
        samples.tensors[0].add_(torch.load(f"{self.data}/{split}.pt"))
        return samples

    def exporte(self):
        pass


@pytest.mark.parametrize(("split", "kind"), [("train", "training"), ("val", "validation")])
def test_a_finished_run_is_not_done_with_other_data(ranks, tmp_path, split, kind):
    for name in ("train", "val"):
        torch.save(0.0, tmp_path / f"{name}.pt")
    words = command(FromFiles, run := tmp_path / "run", data=tmp_path)
    on(ranks(2), *words, "trainer.steps=1").ok()
    assert summary(run)["counts"] == {"cut_samples": 7}
    [warning] = summary(run)["warnings"]
    assert "exporte" in warning
    assert all(text in (run / "report.html").read_text() for text in ("cut samples", "exporte"))
    assert "already finished" in on(ranks(2), *words, "trainer.steps=1").ok().output

    torch.save(1.0, tmp_path / f"{split}.pt")
    before = snapshot(run / "checkpoints")
    for steps in (1, 2):
        outcome = on(ranks(2), *words, f"trainer.steps={steps}")
        assert outcome.status == 2
        assert f"the {kind} data has changed" in outcome.output
    assert snapshot(run / "checkpoints") == before
    shutil.rmtree(run / "checkpoints")
    assert "its checkpoints are gone" in here(*words, "launch=debug", "trainer.steps=1").output


class OftenNaN(Classifier):
    def __init__(self, every):
        super().__init__()
        self.every = every

    def losses(self, model, batch, run):
        run.log({"feature": batch[2].double().mean(), "constant": 3})
        factor = 1 if (run.step % 3 == 0) != self.every else torch.nan
        return {"label": super().losses(model, batch)["label"] * factor}


def test_a_run_that_skips_most_steps_has_failed(ranks, tmp_path):
    on(ranks(2), *command(OftenNaN, tmp_path / "few", "trainer.steps=9", every=True)).ok()
    outcome = on(ranks(2), *command(OftenNaN, tmp_path / "most", "trainer.steps=9", every=False))
    assert "6 of 9 steps were skipped" in outcome.output
    assert (outcome.status, summary(tmp_path / "most")["status"]) == (1, "failed")


def test_what_losses_logs_is_the_mean_over_the_step(ranks, tmp_path):
    on(
        ranks(3), *command(OftenNaN, tmp_path, "batch.size=40", "batch.mbs=13", "trainer.steps=1", every=True)
    ).ok()
    [line] = metrics(tmp_path)
    assert (line["feature"], line["constant"]) == (pytest.approx(19.5), 3)


def test_a_progress_line_has_its_own_steps_loss(ranks, tmp_path):
    words = [*TOY, "task.seconds=[0.12,0,0]", "trainer.steps=12"]
    on(ranks(2), *words, "trainer.log_every=100", f"output_dir={tmp_path}/rare").ok()
    on(ranks(2), *words[:-2], words[-1], "trainer.log_every=1", f"output_dir={tmp_path}/each").ok()
    shown = {
        each["done"]: each["detail"]
        for each in lines(tmp_path / "rare" / "logs" / "events.jsonl")
        if "detail" in each
    }
    assert len(shown) > 2
    for step, detail in shown.items():
        assert detail.startswith(f"loss {metrics(tmp_path / 'each')[step - 1]['train/loss']:.4f}")
