"""Folders that each release has really written, by data/released/write.py, go on as they would have there."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.migrations import read_config
from hydraspeed.stored import FORMAT, flatten
from hydraspeed.train.saved import checkpoints_in
from tests.commands import ROOT, here, metrics, run, snapshot, summary, trials
from tests.data.released.write import OWN, RUNS, SWEEP, SWEEPS, check_out

RELEASED = ROOT / "tests" / "data" / "released"
each_run = pytest.mark.parametrize(("commit", "name"), [(c, name) for c in RUNS for name in RUNS[c]])


@pytest.fixture
def work(tmp_path):
    return shutil.copytree(RELEASED / "inputs", tmp_path / "work")


@pytest.fixture
def folder(work, commit, name):
    return shutil.copytree(RELEASED / commit / "folders" / name, work / name)


@pytest.fixture
def expected(commit, name):
    return RELEASED / commit / "expected" / name


@pytest.fixture
def tolerance(name):
    """Both compute in bf16, whose kernels differ between processors."""
    return 3e-3 if name in ("half-weights", "muon") else 2e-5


def within(work, words):
    with contextlib.chdir(work), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(work)
        return here(*words.split())


def exported(folder):
    within(folder.parent, f"export {folder.name} out").ok()
    [weights] = (folder.parent / "out").glob("*.safetensors")
    return load_file(weights)


def assert_losses(folder, expected, tolerance):
    then = json.loads((expected / "losses.json").read_text())
    now = [[line["train/loss"], line["val/loss"]] for line in metrics(folder)]
    if folder.name == "batch-norm":  # Its running statistics now come from all groups, and were rank 0's.
        now, then = ([training for training, _ in each] for each in (now, then))
    torch.testing.assert_close(now, then[-len(now) :], rtol=tolerance, atol=0)


@each_run
def test_a_run_exports_as_it_did_and_then_resumes_as_it_would_have(
    ranks, commit, name, folder, expected, tolerance
):
    before, steps = snapshot(folder), summary(folder)["steps"]
    torch.testing.assert_close(exported(folder), load_file(expected / "stored.safetensors"), rtol=0, atol=0)
    assert snapshot(folder) == before
    stored_keys = dict(flatten(read_config(folder))).keys()
    stored = Checkpoint(checkpoints_in(folder)[0]).values

    # Twice, so that the second starts from what today's code has stored.
    for step in (steps, steps + 1):
        words = f"{RUNS[commit][name]} trainer.steps={step + 1} output_dir={name}"
        output = ranks(2).run(within, folder.parent, words)[0].ok().output
        assert f"Resuming after step {step}" in output
        assert "candidate" not in output
    assert len(metrics(folder)) == steps + 2
    assert_losses(folder, expected, tolerance)
    weights = load_file(expected / "resumed.safetensors")
    found, names = exported(folder), [key for key in weights if not re.search("running_|_tracked", key)]
    assert found.keys() == weights.keys()
    torch.testing.assert_close(
        [found[key] for key in names], [weights[key] for key in names], rtol=0, atol=tolerance
    )
    assert read_config(folder)["batch"]["group_size"] == (3 if name == "batch-norm" else None)
    assert summary(folder)["best_step"] == min(metrics(folder), key=lambda line: line["val/loss"])["step"]

    # A key that is added to what is stored needs its migration.
    now = Checkpoint(newest := checkpoints_in(folder)[0]).values
    assert dict(flatten(read_config(folder))).keys() == stored_keys
    assert now.keys() <= stored.keys()
    assert now["progress"].keys() == stored["progress"].keys()
    for path in (folder / "run.json", folder / "summary.json", newest / "manifest.json"):
        assert json.loads(path.read_text())["format"] == FORMAT


@pytest.mark.parametrize(("commit", "name"), [("91e370f", "batch-norm")])
def test_a_killed_run_that_depended_on_its_split_keeps_it_on_other_ranks(
    ranks, commit, name, folder, expected
):
    (folder / "summary.json").unlink()
    ranks(1).run(within, folder.parent, f"{RUNS[commit][name]} trainer.steps=4 output_dir={name}")[0].ok()
    assert_losses(folder, expected, 2e-5)


@each_run
def test_a_finished_run_is_left_alone_and_can_be_scored_and_reported_on(
    ranks, commit, name, folder, tolerance
):
    before, stored = snapshot(folder), summary(folder)
    words = f"{RUNS[commit][name]} trainer.steps={stored['steps']} output_dir={name}"
    assert "Resuming" not in within(folder.parent, words).ok().output
    assert snapshot(folder).items() >= before.items()
    assert "Warning" not in ranks(2).run(within, folder.parent, f"eval {name}")[0].ok().output
    scores = json.loads((folder / "eval" / "val.json").read_text())
    assert scores["val/loss"] == pytest.approx(stored["val_loss"], rel=tolerance)
    within(folder.parent, f"report {name}").ok()
    assert f"{stored['val_loss']:.4g}" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("commit", "name"), [("81a32c3", "hf-text"), ("91e370f", "lora"), ("91e370f", "mixture")]
)
def test_a_new_run_goes_on_from_one_on_other_ranks(ranks, commit, name, folder, expected, tolerance):
    words = f"{RUNS[commit][name]} trainer.steps=4 init.path={name} init.load=all zero.stage=3 output_dir=new"
    ranks(3).run(within, folder.parent, words)[0].ok()
    assert len(metrics(folder.parent / "new")) == 2
    assert_losses(folder.parent / "new", expected, tolerance)


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit in SWEEPS for name in SWEEPS[commit]])
def test_a_sweep_keeps_its_measurements_and_trains_its_winner(ranks, name, folder):
    before, best = trials(folder), summary(folder)["best"]
    other = ranks(2).run(within, folder.parent, f"{SWEEP} comm.bucket_mb=2 output_dir={name}")[0]
    assert "comm.bucket_mb was" in other.output
    (folder / "summary.json").unlink()
    words = f"{SWEEP} autotune.then_train=true trainer.steps=1 output_dir={name}"
    ranks(2).run(within, folder.parent, words)[0].ok()
    assert [line["peak_memory_mb"] for line in trials(folder)] == [line["peak_memory_mb"] for line in before]
    assert summary(folder / "train")["mbs"] == best["mbs"]


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["91e370f", pytest.param("81a32c3", marks=pytest.mark.full)])
def test_the_tuning_cache_answers(commit, work):
    """Written here and now, since an entry is for one kind of machine."""
    try:
        release = check_out(commit, work / "release")
    except subprocess.CalledProcessError:
        pytest.skip("needs a git clone that has the release")
    words, cache = (
        [*OWN.split(), "batch.mbs=auto", "trainer.steps=1"],
        {"XDG_CACHE_HOME": str(work / "cache")},
    )
    run(*words, "output_dir=then", cwd=work, env=release | cache).ok()
    assert summary(work / "then")["format"] == 1
    assert "from the cache" in run(*words, "output_dir=now", cwd=work, env=cache).ok().output
