"""Has a release write the folders that the tests open: `python write.py COMMIT SCRATCH`, with the dev extra.

For each run it keeps the folder after step 2, and beside it what that release made of it: its export, and the
losses and the export after two more steps. SCRATCH's path ends up in the folders.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
COMMON = "batch.size=6 schedule=constant trainer.log_every=1 trainer.eval_every=1 checkpoint.keep=1"
LM = f"{COMMON} task.path=text.txt task.layers=2 task.heads=1 task.width=4 task.context=8"
HF = f"{COMMON} task=hf_lm task.model=model task.context=64 optim.eps=1e-4"
OWN = f"{COMMON} --config-dir conf task=own"
_OF_BOTH = {"batch-norm": f"{OWN} task.batch_norm=true", "csv": f"{HF} task.path=notes.csv"}
RUNS = {
    "81a32c3": _OF_BOTH | {"hf-text": f"{HF} task.path=text.txt"},
    "91e370f": _OF_BOTH
    | {
        "lora": f"{HF} task.path=chats.jsonl task.lora.rank=2",
        "half-weights": f"{LM} precision=bf16 half_weights=true zero.stage=2",
        "muon": f"{LM} optim=muon zero.stage=1",
        "ema": f"{OWN} ema.decay=0.5 checkpoint.best=true zero.stage=3",
        "mixture": f"{OWN} task.named=true +data.weights.few=2 +data.weights.many=1",
        "auto": f"{OWN} batch.mbs=auto",
        "csv-of-81a32c3": _OF_BOTH["csv"],
    },
}
SWEEP = f"{OWN} autotune=grid"
SWEEPS = {"81a32c3": ["grid"], "91e370f": ["grid", "grid-of-81a32c3"]}
_CLUTTER = shutil.ignore_patterns("report.html", "rank-*.log", "lock", "events.jsonl", "__pycache__")


def check_out(commit, folder):
    """Returns the variables with which Python finds that release."""
    archive = subprocess.check_output(["git", "archive", commit, "hydraspeed", "conf"], cwd=HERE.parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": f"{folder}:{folder}/hydraspeed/_plugins", "WANDB_MODE": "disabled"}


def main(commit, scratch):
    shutil.copytree(HERE / "inputs", scratch)
    variables = os.environ | {"XDG_CACHE_HOME": f"{scratch}/cache"} | check_out(commit, scratch / "release")

    def hydraspeed(words):
        command = [sys.executable, "-m", "hydraspeed", *words.split()]
        subprocess.run(command, cwd=scratch, env=variables, check=True)

    def begin(name, words):
        """`X-of-COMMIT` is what that earlier release wrote, and this one has gone on with."""
        base, _, earlier = name.partition("-of-")
        if earlier:
            shutil.copytree(HERE / earlier / "folders" / base, scratch / name)
            (scratch / name / "summary.json").unlink()
        hydraspeed(f"train {words} output_dir={name}")
        shutil.copytree(scratch / name, HERE / commit / "folders" / name, ignore=_CLUTTER)

    for name, words in RUNS[commit].items():
        steps = 3 if "-of-" in name else 2
        begin(name, f"{words} trainer.steps={steps}")
        (expected := HERE / commit / "expected" / name).mkdir(parents=True)
        for when in ("stored", "resumed"):
            if when == "resumed":
                hydraspeed(f"train {words} trainer.steps={steps + 2} output_dir={name}")
            hydraspeed(f"export {name} {name}-{when}")
            [weights] = (scratch / f"{name}-{when}").glob("*.safetensors")
            shutil.copy(weights, expected / f"{when}.safetensors")
        lines = map(json.loads, (scratch / name / "metrics.jsonl").read_text().splitlines())
        losses = [[line["train/loss"], line["val/loss"]] for line in lines]
        (expected / "losses.json").write_text(json.dumps(losses))
    for name in SWEEPS[commit]:
        begin(name, SWEEP)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
