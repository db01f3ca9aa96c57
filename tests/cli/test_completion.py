import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.commands import ROOT, here


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rep", ["report"]),
        ("train comm=f", ["comm=fp16", "comm=fp32"]),
        ("comm=fp16 -m train batch.m", ["batch.mbs="]),
        ("train launch=slurm launch.parti", ["launch.partition="]),
        (f"train --config-dir {ROOT / 'tests' / 'conf'} task=t", ["task=toy"]),
        ("train --mul", ["--multirun"]),
        ("train comm=fp61 batch.", []),
        ("report ", []),
    ],
)
def test_choices(line, expected, monkeypatch):
    monkeypatch.setenv("COMP_LINE", f"hydraspeed {line}")
    assert sorted(here("-sc", "query=bash").ok().output.split()) == expected


def test_the_manuals_line_makes_bash_complete(tmp_path):
    [install] = [line for line in manual.COMMANDS["configuration.md"] if "-sc install" in line]
    press_tab = """
        COMP_LINE="hydraspeed train autotune=gr" COMP_WORDS=(hydraspeed train autotune=gr) COMP_CWORD=2
        COMP_POINT=${#COMP_LINE}
        $(complete -p hydraspeed | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(
        ["bash", "-c", f"{install}\n{press_tab}"], cwd=tmp_path, env=os.environ | path, text=True, timeout=60
    )
    assert output.split() == ["autotune=grid"]
    assert not list(tmp_path.iterdir())
