import shutil

import pytest
import yaml
from safetensors.torch import load_file

from tests.commands import here, on

OWN_TASK = """
from hydraspeed.tasks.lm import LanguageModel

class Own(LanguageModel):
    def export(self, weights, out):
        (out / "names.txt").write_text(" ".join(weights))
"""


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    """A run whose data file is gone."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text").write_text("a few words " * 20)
    words = [f"task.path={folder}/text", "task.layers=1", "task.width=8", "task.context=8"]
    on(ranks(2), *words, "trainer.steps=1", f"output_dir={folder}/run").ok()
    (folder / "text").unlink()
    return folder / "run"


@pytest.mark.parametrize(
    ("changes", "status", "message", "extra_files"),
    [
        ({}, 0, "Wrote", []),
        ({"_target_": "gone.Task"}, 0, "cannot load gone.Task", []),
        ({"_target_": "exporting.Own", "path": None}, 0, "Wrote", ["names.txt"]),
        ({"_target_": "exporting.Own"}, 2, "The task's export failed", []),
    ],
)
def test_the_weights_are_always_written(
    trained, tmp_path, monkeypatch, changes, status, message, extra_files
):
    (tmp_path / "exporting.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    run = shutil.copytree(trained, tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["task"] |= changes
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    outcome = here("export", run, tmp_path / "out")
    assert outcome.status == status and message in outcome.output
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.safetensors", *extra_files]
    assert "tokens.weight" in load_file(tmp_path / "out" / "model.safetensors")
