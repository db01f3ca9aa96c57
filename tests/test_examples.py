import re
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from hydraspeed.cli.compose import settings_from
from tests.commands import ROOT, here, metrics, run

PROJECT = ROOT / "examples" / "own_task"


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


def test_own_loop_as_one_plain_process():
    output = run(ROOT / "examples" / "own_loop.py", program=[sys.executable]).ok().output
    assert float(re.search(r"step 100: losses (\S+)", output)[1]) < 0.1
