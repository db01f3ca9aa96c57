import fcntl
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from hydraspeed.cli.export_folder import RECEIPT
from tests.commands import here, on, snapshot

OWN_TASK = """
from hydraspeed.tasks.lm import LanguageModel

class Own(LanguageModel):
    def export(self, weights, out):
        (out / "names.txt").write_text(" ".join(weights))

class Nested(LanguageModel):
    def export(self, weights, out):
        (out / "parts").mkdir()
        for name in ("chat_template.jinja", "parts/one"):
            (out / name).write_text("ours")

class Interrupted(LanguageModel):
    def export(self, weights, out):
        (out / "model.safetensors").write_text("half")
        raise KeyboardInterrupt

class Stateful(LanguageModel):
    def build_model(self):
        model = super().build_model()
        model.__class__ = type("Counting", (type(model),), {"get_extra_state": lambda self: {"seen": 7}})
        return model
"""


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != RECEIPT)


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    """A run whose data file is gone."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text").write_text("a few words " * 20)
    words = [f"task.path={folder}/text", "task.layers=1", "task.width=8", "task.context=8"]
    on(ranks(2), *words, "trainer.steps=1", f"output_dir={folder}/run").ok()
    (folder / "text").unlink()
    return folder / "run"


@pytest.fixture
def run_with(trained, tmp_path, monkeypatch):
    """A copy of the run, with other settings."""
    (tmp_path / "exporting.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)

    def copy(init=None, **changes):
        run = shutil.copytree(trained, tmp_path / "run", dirs_exist_ok=True)
        config = yaml.safe_load((run / "config.yaml").read_text())
        config["task"] |= changes
        config["init"]["path"] = init
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        return run

    return copy


@pytest.mark.parametrize(
    ("changes", "status", "message", "extra_files"),
    [
        ({}, 0, "Wrote", []),
        ({"_target_": "gone.Task"}, 0, "cannot load gone.Task", []),
        ({"_target_": "exporting.Own", "path": None}, 0, "Wrote", ["names.txt"]),
        ({"_target_": "exporting.Own"}, 2, "The task's export failed", []),
    ],
)
def test_the_weights_are_always_written(run_with, tmp_path, changes, status, message, extra_files):
    run = run_with(**changes)
    outcome = here("export", run, tmp_path / "out")
    assert outcome.status == status and message in outcome.output
    assert names_in(tmp_path / "out") == ["model.safetensors", *extra_files]
    assert "tokens.weight" in load_file(tmp_path / "out" / "model.safetensors")


def test_a_tasks_export_is_not_passed_over_in_silence(run_with, tmp_path):
    words = ["task._target_=exporting.Own", "task.layers=1", "task.width=8", "task.context=8", "launch=debug"]
    here(*words, "trainer.steps=1", "trainer.eval_samples=0", f"output_dir={tmp_path}/own").ok()
    config = tmp_path / "own" / "config.yaml"
    config.write_text(config.read_text().replace("exporting.Own", "gone.Own"))
    moved = shutil.copytree(next((tmp_path / "own" / "checkpoints").glob("step-*")), tmp_path / "a/b/moved")
    for source in (tmp_path / "own", moved):
        outcome = here("export", source, out := tmp_path / "out" / source.name)
        assert outcome.status == 2 and "The task's export failed" in outcome.output
        assert names_in(out) == ["model.safetensors"]


def test_an_earlier_export_is_replaced_whole_and_the_users_files_stay(trained, run_with, tmp_path):
    here("export", run_with(_target_="exporting.Nested", path=None), tmp_path / "first").ok()
    out = shutil.copytree(tmp_path / "first", tmp_path / "out")
    for name in ("README.md", "config.json"):
        (out / name).write_text("the user's")
    (killed := out / f".hydraspeed-export.{'0' * 32}").mkdir()
    (killed / "model.safetensors").write_text("half")
    (out / f".model.safetensors.{'0' * 32}").write_text("half")
    here("export", trained, out).ok()
    assert names_in(out) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "config.json",
        "names.txt",
        "model-00001-of-00002.safetensors",
        "adapter_config.json",
    ],
)
def test_anything_else_needs_force(run_with, tmp_path, name):
    run, out = run_with(_target_="exporting.Own", path=None), tmp_path / "out"
    out.mkdir()
    for each in (name, "notes.md"):
        (out / each).write_text("the user's")
    before, refused = snapshot(out), here("export", run, out)
    assert refused.status == 2 and f"{name}. Choose another folder, or add --force" in refused.output
    assert snapshot(out) == before
    here("export", run, out, "--force").ok()
    assert names_in(out) == ["model.safetensors", "names.txt", "notes.md"]
    assert [path.name for path, content in snapshot(out).items() if content == b"the user's"] == ["notes.md"]


def test_a_file_that_the_user_has_edited_is_theirs(run_with, tmp_path):
    run, out = run_with(_target_="exporting.Own", path=None), tmp_path / "out"
    here("export", run, out).ok()
    (out / "names.txt").write_text("edited")
    assert here("export", run, out).status == 2
    assert (out / "names.txt").read_text() == "edited"


@pytest.mark.parametrize(
    ("changes", "status"),
    [({"_target_": "exporting.Interrupted", "path": None}, 130), ({"_target_": "exporting.Own"}, 2)],
)
def test_an_export_that_fails_leaves_the_earlier_one(run_with, tmp_path, changes, status):
    here("export", run_with(_target_="exporting.Nested", path=None), tmp_path / "out").ok()
    before = snapshot(tmp_path / "out")
    assert here("export", run_with(**changes), tmp_path / "out", "--force").status == status
    assert snapshot(tmp_path / "out") == before


def test_a_kill_between_two_renames_leaves_no_model_and_needs_no_force(
    trained, run_with, tmp_path, monkeypatch
):
    run, out, replace = run_with(_target_="exporting.Nested", path=None), tmp_path / "out", Path.replace
    here("export", trained, out).ok()

    def dying(self, target):
        if target == out / "model.safetensors":
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        assert here("export", run, out).status == 130
    assert names_in(out) == ["chat_template.jinja", "parts", "parts/one"]
    here("export", trained, out).ok()
    assert names_in(out) == ["model.safetensors"]


def test_two_exports_do_not_share_a_folder(trained, tmp_path):
    fcntl.flock(handle := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    outcome = here("export", trained, tmp_path)
    os.close(handle)
    assert outcome.status == 2 and "Another export" in outcome.output


@pytest.mark.parametrize("out", ["base", "link", "real", "models--a--b/snapshots/1"])
@pytest.mark.parametrize("key", ["init", "backbone"])
def test_the_base_model_is_refused_even_with_force(trained, run_with, tmp_path, key, out):
    here("export", trained, tmp_path / "real").ok()
    for folder in ("base", "models--a--b/blobs", "models--a--b/snapshots/1"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "base" / "model.safetensors").symlink_to(tmp_path / "real" / "model.safetensors")
    (tmp_path / "link").symlink_to("base")
    run = run_with(**{key: str(tmp_path / "base")})
    before, outcome = snapshot(tmp_path), here("export", run, tmp_path / out, "--force")
    assert outcome.status == 2 and "base model" in outcome.output
    assert snapshot(tmp_path) == before


def test_a_modules_extra_state_is_exported(run_with, tmp_path):
    words = ["task._target_=exporting.Stateful", "task.layers=1", "task.width=8", "task.context=8"]
    here(
        *words, "launch=debug", "trainer.steps=1", "trainer.eval_samples=0", f"output_dir={tmp_path}/own"
    ).ok()
    here("export", tmp_path / "own", tmp_path / "out").ok()
    assert torch.load(tmp_path / "out" / "extra_state.pt") == {"_extra_state": {"seen": 7}}
