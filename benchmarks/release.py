"""Step time against the last release, and with offloading against without, on two ranks in interleaved rounds.

[AGAINST=COMMIT] python -m benchmarks.release [CASE[:MBS] ...]
"""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from dataclasses import replace

from benchmarks import harness, step_time
from benchmarks.contenders import through_engine
from benchmarks.step_time import Case, ours, run

RELEASE, PACKAGE = os.environ.get("AGAINST", "91e370f"), "hydraspeed_released"
ROUNDS = 12
released = partial(through_engine, PACKAGE)
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}

CASES = {
    **{
        name: replace(case, peers={RELEASE: (0.95, [partial(released, **case.ours.keywords)])}, rounds=ROUNDS)
        for name, case in step_time.CASES.items()
        if "delta_gather" not in case.ours.keywords
    },
    **{
        f"stage {stage}": Case(
            partial(ours, stage=stage),
            {RELEASE: (0.95, [partial(released, stage=stage)])},
            rounds=ROUNDS,
            mbs=2,
        )
        for stage in range(4)
    },
    **{
        f"stage {stage} with offloading": Case(
            partial(ours, stage=stage, **OFFLOAD),
            {
                RELEASE: (0.95, [partial(released, stage=stage, **OFFLOAD)]),
                "the same without offloading": (0.95 if stage < 3 else None, [partial(ours, stage=stage)]),
            },
            rounds=ROUNDS // 3,
            mbs=2,
        )
        for stage in (1, 2, 3)
    },
}


def check_out_release(folder: Path, commit: str) -> bool:
    archive = subprocess.run(
        ["git", "archive", commit, "hydraspeed", "conf"], cwd=harness.ROOT, capture_output=True
    )
    if not archive.returncode:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return not archive.returncode


def unpack_release(folder: Path, commit: str) -> bool:
    """Under another name, so that both versions can take turns in one process."""
    if not check_out_release(folder, commit):
        return False
    for path in (folder / "hydraspeed").rename(folder / PACKAGE).rglob("*.py"):
        path.write_text(re.sub(r"\bhydraspeed(?=\.)", PACKAGE, path.read_text()))
    return True


if __name__ == "__main__":
    if harness.is_rank():
        sys.path.append(sys.argv[1])
        device = harness.join()
        for name in sys.argv[2:]:
            name, _, mbs = name.partition(":")
            run(name, replace(CASES[name], mbs=int(mbs or CASES[name].mbs)), device)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if unpack_release(Path(scratch), RELEASE):
                for rate, names in step_time.by_link(sys.argv[1:] or list(CASES), CASES).items():
                    harness.launch("benchmarks.release", scratch, *names, link_mbit=rate)
            else:
                print(f"Skipped: this is not a git clone that has the commit {RELEASE}.")
