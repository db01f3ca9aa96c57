import os
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, here, run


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


def test_the_manuals_line_makes_bash_complete(tmp_path, manuals_lines):
    [install] = manuals_lines
    press_tab = """
        COMP_LINE="hydraspeed train autotune=gr" COMP_WORDS=(hydraspeed train autotune=gr) COMP_CWORD=2
        COMP_POINT=${#COMP_LINE}
        $(complete -p hydraspeed | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = run(f"{install}\n{press_tab}", program=["bash", "-c"], cwd=tmp_path, env=path).ok().output
    assert output.split() == ["autotune=grid"]
    assert not list(tmp_path.iterdir())
