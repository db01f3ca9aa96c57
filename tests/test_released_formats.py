"""What a release has stored must open in every later one. Never write these folders again: add new ones."""

import contextlib
import json
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hydraspeed.stored import FORMAT
from hydraspeed.tasks.gpt import GPT
from tests.commands import ROOT, here, metrics, summary, trials
from tests.engine.oracle import MODES

TINY = ["task.layers=1", "task.heads=1", "task.width=4", "task.context=8", "trainer.eval_samples=4"]
TINY += ["batch.size=6", "schedule=constant", "trainer.log_every=1"]
RUN = [*TINY, "comm=fp16", "zero.stage=1", "batch.mbs=auto"]
SWEEP = [*TINY, "autotune=grid"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/data/released/81a32c3", tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def set_position(group, folder, *words):
    def in_folder():
        with contextlib.chdir(folder.parent):
            return here(*words, "task.path=text.txt", f"output_dir={folder}")

    return group.run(in_folder)[0].ok()


def test_a_run_resumes_to_the_losses_that_it_would_have_had(ranks, stored):
    before = metrics(stored / "run")
    outcome = set_position(ranks(2), stored / "run", *RUN, "trainer.steps=5")
    assert "Resuming after step 2" in outcome.output
    assert "candidate" not in outcome.output
    assert metrics(stored / "run")[:2] == before
    unbroken = json.loads((stored / "unbroken-losses.json").read_text())
    assert [line["train/loss"] for line in metrics(stored / "run")] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize(
    ("commit", "name"),
    [
        *(("81a32c3", name) for name in [*map(str, MODES), "2-own-optimizer"]),
        *(("91e370f", name) for name in ["0", "2+offload", "3"]),
    ],
)
def test_an_engines_checkpoint_resumes_as_it_would_have(ranks, commit, name):
    folder = ROOT / "tests/data/released" / commit

    def resume(mode=None):
        script = runpy.run_path(str(folder.parent / "engine_script.py"))
        saved_at, optimizer_class = script["RUNS"][name]
        engine, temperature = script["start"](mode or saved_at, optimizer_class, seed=1)
        assert engine.load_checkpoint(folder / "engine", name)[1] == {"name": name}
        return script["train"](engine, temperature, 6)

    expected = load_file(folder / "engine" / f"{name}.safetensors")
    for mode in (None, "3" if name == "0" else "0"):
        torch.testing.assert_close(ranks(2).run(resume, mode)[1], expected, rtol=0, atol=2e-7)


def test_a_run_is_scored_and_has_a_best_step(ranks, stored):
    def score():
        with contextlib.chdir(stored):
            return here("eval", "run", "--checkpoint", "best", "trainer.eval_samples=4", "zero.stage=3")

    assert "Warning" not in ranks(3).run(score)[0].ok().output
    scores = json.loads((stored / "run" / "eval" / "val.json").read_text())
    assert scores["val/loss"] == pytest.approx(summary(stored / "run")["val_loss"], rel=1e-5)


def test_a_new_run_goes_on_from_it(ranks, stored):
    set_position(
        ranks(2), stored / "new", *TINY, "comm=fp16", "init.path=run", "init.load=all", "trainer.steps=5"
    )
    unbroken = json.loads((stored / "unbroken-losses.json").read_text())
    assert [line["train/loss"] for line in metrics(stored / "new")] == pytest.approx(unbroken[2:], rel=1e-4)


@pytest.mark.parametrize("key", ["ema.decay=0.9", "init.path=weights.safetensors"])
def test_a_later_key_cannot_change_what_it_computes(stored, key):
    assert "was None, and is now" in here(*RUN, "task.path=text.txt", "output_dir=run", key).output


def test_a_run_exports(stored):
    here("export", "run", "out").ok()
    weights = load_file("out/model.safetensors")
    torch.testing.assert_close(weights, load_file("weights.safetensors"), rtol=0, atol=0)
    GPT(len(weights["tokens.weight"]), 8, 1, 1, 4, 0.0, False).load_state_dict(weights)


@pytest.mark.parametrize(("name", "expected"), [("run", "2.185"), ("sweep", "batch.mbs=")])
def test_a_folder_is_reported_on(stored, name, expected):
    here("report", name).ok()
    assert expected in (stored / name / "report.html").read_text()


def test_a_sweep_goes_on_to_train_with_its_winner(ranks, stored):
    best = summary(stored / "sweep")["best"]
    outcome = set_position(ranks(2), stored / "sweep", *SWEEP, "autotune.then_train=true", "trainer.steps=1")
    assert "candidate" not in outcome.output
    assert summary(stored / "sweep" / "train")["mbs"] == best["mbs"]
    config = here("--config-dir", "sweep", "experiment=best", "--cfg", "job").ok().output
    assert f"mbs: {best['mbs']}\n" in config


def test_a_sweep_that_was_cut_short_keeps_its_measurements(ranks, stored):
    before = trials(stored / "sweep")
    (stored / "sweep" / "summary.json").unlink()
    set_position(ranks(2), stored / "sweep", *SWEEP)
    assert [line["peak_memory_mb"] for line in trials(stored / "sweep")] == [
        line["peak_memory_mb"] for line in before
    ]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("run/run.json", ["report", "run"]),
        ("run/run.json", [*RUN, "task.path=text.txt", "output_dir=run"]),
        ("sweep/summary.json", [*SWEEP, "task.path=text.txt", "output_dir=sweep"]),
        ("run/checkpoints/step-00000002/manifest.json", ["export", "run", "out"]),
    ],
)
def test_a_later_format_is_refused(stored, file, words):
    (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | {"format": FORMAT + 1}))
    outcome = here(*words)
    assert outcome.status == 2
    assert "needs a newer hydraspeed" in outcome.output
