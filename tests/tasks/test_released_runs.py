"""A run of `hf_lm` that release 81a32c3 has written, from this clone's history, goes on as it began."""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
import torch
import transformers

from tests.commands import ROOT, here, losses, on, run, summary
from tests.tasks.test_chat_data import write_csv
from tests.tasks.tiny_models import save_model

pytestmark = pytest.mark.slow


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(
        ["git", "archive", "81a32c3", "hydraspeed", "conf"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs a git clone that has the release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


@pytest.mark.full
def test_its_csv_stays_text_for_a_resume_an_eval_and_an_export(ranks, release, tmp_path):
    model, path = save_model(tmp_path / "model", tie_word_embeddings=True), tmp_path / "notes.csv"
    write_csv(path, [{"id": number, "text": f"Note, {number * 'é'}"} for number in range(30)], "utf-16")
    words = ["task=hf_lm", f"task.model={model}", f"task.path={path}", "task.context=32", "batch.size=5"]
    words += ["schedule=constant", "trainer.steps=4", "trainer.log_every=1", "trainer.eval_every=2"]
    words += ["checkpoint.every=2", "checkpoint.keep=2"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    plugins = f"{release}:{release}/hydraspeed/_plugins"
    run(*words, f"output_dir={whole}", cwd=release, env={"PYTHONPATH": plugins}).ok()
    assert "lora" not in (whole / "config.yaml").read_text()

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step-00000004", "summary.json"))
    (resumed / "checkpoints" / "latest").write_text("step-00000002")
    assert "step 2" in on(ranks(3), *words, "zero.stage=3", f"output_dir={resumed}").ok().output
    torch.testing.assert_close(
        *([each[1] for each in losses(folder)] for folder in (resumed, whole)), rtol=1e-5, atol=0
    )

    on(ranks(2), "eval", whole).ok()
    scored = json.loads((whole / "eval" / "val.json").read_text())["val/loss"]
    assert scored == pytest.approx(summary(whole)["val_loss"], rel=1e-5)
    path.unlink()
    for folder in (whole, resumed):
        here("export", folder, folder / "out").ok()
    exported = (transformers.AutoModelForCausalLM.from_pretrained(each / "out") for each in (whole, resumed))
    torch.testing.assert_close(*(each.state_dict() for each in exported), rtol=0, atol=1e-4)
