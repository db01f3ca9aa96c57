"""How often `search=halving` finds the grid's winner on the Tiny Shakespeare recipe, and in how many steps.

SHAKESPEARE=input.txt python -m benchmarks.halving [SEED ...]

No clock is read. The grid is the same command without the search: it trains the stopped trials to their end.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.recipe import TEXT

SWEPT = ["optim.lr=1e-3,3e-3,1e-2", "optim.weight_decay=0.01,0.1,1.0"]


def multirun(folder: str, *overrides: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The winner, and all jobs from the best to the worst."""
    recipe = [
        "experiment=shakespeare",
        f"task.path={TEXT}",
        "launch.ranks_per_node=1",
        f"output_dir={folder}",
    ]
    command = [sys.executable, "-m", "hydraspeed", "--multirun", *recipe, *SWEPT, *overrides]
    subprocess.run(command, env=os.environ | harness.ENVIRONMENT, check=True, capture_output=True)
    summary = json.loads(Path(folder, "summary.json").read_text())
    return summary["best"], [job for setting in summary["ranking"] for job in setting["jobs"]]


def main(seeds: list[str]) -> None:
    hits, shares = 0, []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            found, trials = multirun(folder, f"seed={seed}", "search=halving")
            best, grid = multirun(folder, f"seed={seed}")
        place = 1 + [job["folder"] for job in grid].index(found["folder"])
        hits += place == 1
        shares.append(sum(job["step"] for job in trials) / sum(job["step"] for job in grid))
        harness.say(
            f"Seed {seed}: the search found {' '.join(found['overrides'])} at {found['value']:.4f}, number {place} of "
            f"the grid, whose winner is {' '.join(best['overrides'])} at {best['value']:.4f}, and whose worst is at "
            f"{grid[-1]['value']:.4f}"
        )
    harness.say(f"It found the grid's winner for {hits} of {len(seeds)} seeds")
    harness.report("The search's steps over the grid's", shares, at_most=0.4)


if __name__ == "__main__":
    if TEXT.is_file():
        main(sys.argv[1:] or ["0", "1", "2", "3"])
    else:
        harness.say(
            "Skipped the search: set SHAKESPEARE to the text of Tiny Shakespeare (karpathy/char-rnn)."
        )
