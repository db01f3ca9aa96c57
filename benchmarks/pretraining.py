"""Pretraining: Muon on Tiny Shakespeare, a set of 10 billion samples, packing, and tokenising.

SHAKESPEARE=input.txt python -m benchmarks.pretraining [muon] [large] [packing] [tokenising]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch

from benchmarks import harness
from benchmarks.chat_memory import peak_mb, save_model, size_mb
from benchmarks.recipe import TEXT
from benchmarks.release import check_out_release
from hydraspeed.tasks.hf_lm import FineTuning

RELEASE = "81a32c3"


def train(folder: Path, *words: str, package: Path = harness.ROOT) -> tuple[float, list[dict[str, Any]]]:
    """The command's seconds, and its metrics."""
    command = [sys.executable, "-m", "hydraspeed", "train", *words, f"output_dir={folder}"]
    began = time.perf_counter()
    subprocess.run(
        command,
        env=os.environ | harness.ENVIRONMENT | {"PYTHONPATH": str(package)},
        cwd=package,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return time.perf_counter() - began, list(
        map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    )


def muon(scratch: Path) -> None:
    harness.say("Tiny Shakespeare's validation loss after 600 steps")
    common = ["experiment=shakespeare_muon", f"task.path={TEXT}", "trainer.eval_every=null"]
    seconds, lines = train(scratch / "muon", *common)
    harness.report(
        f"Muon, in {seconds:.0f} s: {lines[-1]['val/loss']:.4f}", [lines[-1]["val/loss"]], at_most=1.88
    )
    for rate in (2e-3, 4e-3, 6e-3):
        seconds, lines = train(scratch / str(rate), *common, "optim=adamw", f"optim.lr={rate}")
        harness.report(f"AdamW at {rate:g}, in {seconds:.0f} s", [lines[-1]["val/loss"]])


class Endless:
    def __init__(self, context: int, **unused: Any) -> None:
        self._length = context

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor([index % 7.0])

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Linear(1, 1)

    def build_dataset(self, split: str) -> Any:
        return self if split == "train" else None

    def losses(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {"square": model(batch).square().sum()}


def large(scratch: Path) -> None:
    harness.say("A command of 3 steps on 10 billion samples, against one on 1,000")
    common, ratios, more = ["task._target_=benchmarks.pretraining.Endless", "trainer.steps=3"], [], []
    for number in range(3):
        small, big = (
            train(scratch / f"{number}-{length}", *common, f"task.context={length}")
            for length in (1000, 10**10)
        )
        ratios.append(big[0] / small[0])
        more.append(big[1][-1]["perf/peak_memory_mb"] - small[1][-1]["perf/peak_memory_mb"])
    harness.report("its time", ratios)
    harness.report("MB more for a rank", more, at_most=100)


def write_documents(path: Path, count: int) -> Path:
    """Speeches from the plays: about 45 tokens each, and very unequal."""
    speeches = TEXT.read_text().split("\n\n")
    path.write_text(
        "".join(json.dumps({"text": each}) + "\n" for each in random.Random(0).choices(speeches, k=count))
    )
    return path


def packing(scratch: Path) -> None:
    harness.say(f"Short documents at a context of 512: real tokens a second against {RELEASE}")
    if not check_out_release(release := scratch / "release", RELEASE):
        harness.say(f"Skipped: this is not a git clone that has the commit {RELEASE}.")
        return
    model, data = save_model(scratch / "model", 128, 4), write_documents(scratch / "data.jsonl", 20_000)
    common = [
        "task=hf_lm",
        f"task.model={model}",
        "task.context=512",
        "trainer.eval_samples=0",
        "trainer.log_every=1",
    ]

    def speed(name: str, *words: str, **options: Any) -> tuple[float, list[dict[str, Any]]]:
        lines = train(scratch / name, *common, f"task.path={data}", "trainer.steps=7", *words, **options)[1][
            1:
        ]
        seconds = [line["time/step_ms"] for line in lines]
        return statistics.fmean([line["perf/tokens_per_s"] for line in lines], seconds), lines

    # About as many real tokens in a step, and the release at its best mbs.
    ours, lines = speed("packed", "task.pack=true", "batch.size=6")
    theirs = {
        mbs: speed(f"old-{mbs}", "batch.size=64", f"batch.mbs={mbs}", package=release)[0] for mbs in (2, 4)
    }
    best = max(theirs, key=theirs.__getitem__)
    harness.report(
        f"{ours:,.0f} against {theirs[best]:,.0f}, at its best mbs of {best}",
        [ours / theirs[best]],
        at_least=2,
    )
    harness.report(
        "loading's share of a step",
        [line["time/data_ms"] / line["time/step_ms"] for line in lines],
        at_most=0.02,
    )
    files = [data, write_documents(scratch / "more.jsonl", 200_000)]
    small, big = (
        peak_mb(
            scratch,
            *common,
            "task.pack=true",
            "batch.size=2",
            "trainer.steps=2",
            f"task.path={path}",
            f"output_dir={path}.run",
        )
        for path in files
    )
    harness.report(f"peak memory at ten times the corpus ({size_mb(files[1]):.0f} MB)", [big / small])


def tokenising(scratch: Path) -> None:
    import transformers

    harness.say("Tokenising 100,000 short documents into the cache, against the tokenizer's own batch calls")
    model, data = save_model(scratch / "model", 16, 1), write_documents(scratch / "data.jsonl", 100_000)
    texts, tokenizer = (
        [json.loads(line)["text"] for line in data.read_text().splitlines()],
        transformers.AutoTokenizer.from_pretrained(model),
    )
    ratios = []
    for number in range(3):
        os.environ["XDG_CACHE_HOME"], began = str(scratch / str(number)), time.perf_counter()
        FineTuning(str(model), str(data)).build_dataset("train")
        ours, began = time.perf_counter() - began, time.perf_counter()
        for start in range(0, len(texts), 1000):
            tokenizer(texts[start : start + 1000], return_attention_mask=False)
        ratios.append((time.perf_counter() - began) / ours)
    harness.report("speed", ratios, at_least=0.7)


if __name__ == "__main__":
    if not TEXT.is_file():
        harness.say(
            "Skipped pretraining: set SHAKESPEARE to the text of Tiny Shakespeare (karpathy/char-rnn)."
        )
    else:
        parts = {each.__name__: each for each in (muon, large, packing, tokenising)}
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as folder:
                parts[name](Path(folder))
