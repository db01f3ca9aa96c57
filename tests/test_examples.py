import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from hydraspeed.cli.compose import settings_from
from tests import manual
from tests.commands import ROOT, here, lines, metrics, run, summary

PROJECT = ROOT / "examples" / "own_task"


@pytest.mark.full
@pytest.mark.slow
def test_own_task_through_the_console_script(tmp_path):
    script = [Path(sys.executable).with_name("hydraspeed")]
    run(
        "--config-dir", "conf", "experiment=spirals", f"output_dir={tmp_path}", program=script, cwd=PROJECT
    ).ok()
    assert metrics(tmp_path)[-1]["val/accuracy"] > 0.95


def test_the_cluster_profile_is_valid():
    output = here("--config-dir", PROJECT / "conf", "launch=cluster", "--cfg", "job").ok().output
    assert settings_from(OmegaConf.create(yaml.safe_load(output))).launch.ranks == 8


@pytest.mark.slow
@pytest.mark.full
def test_own_loop_as_one_plain_process():
    output = run(ROOT / "examples" / "own_loop.py", program=[sys.executable]).ok().output
    assert float(re.search(r"step 100: losses (\S+)", output)[1]) < 0.1


EXPERIMENT = ROOT / "examples" / "experiment"


@pytest.mark.slow
def test_the_walk_through(tmp_path, manuals_lines):
    folder = shutil.copytree(EXPERIMENT, tmp_path / "experiment")
    outputs = [run(*manual.arguments(line), cwd=folder).ok().output for line in manuals_lines]
    first, test = summary(folder / "first"), json.loads((folder / "first" / "eval" / "test.json").read_text())
    assert (first["ended_by"], test["step"]) == ("patience", first["best_step"])
    assert test["test/macro_f1"] > 0.8
    assert len(lines(folder / "first" / "eval" / "test.predictions.jsonl")) == 512
    assert "Warning" not in "".join(outputs[:-1])
    assert "3.weight is (4, 64) there and (6, 64) here" in outputs[-1]
    [block] = manual.blocks("evaluate.md", "python")
    assert "Done: 50 steps" in run("-c", block, program=[sys.executable], cwd=folder).ok().output


def train_two_towers(folder):
    with contextlib.chdir(EXPERIMENT):
        return here(
            "--config-dir", "conf", "experiment=two_towers", "trainer.epochs=5", f"output_dir={folder}"
        )


@pytest.mark.slow
def test_two_towers_learn_to_match(ranks, tmp_path):
    assert "Warning" not in ranks(2).run(train_two_towers, tmp_path)[0].ok().output
    assert summary(tmp_path)["val_loss"] < 0.5
    assert max(len(path.read_text().splitlines()) for path in EXPERIMENT.glob("*.py")) < 80
