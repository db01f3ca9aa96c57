"""One Trainer script in bf16 on two ranks, under `exec` and under DeepSpeed, which take turns.

python -m benchmarks.trainer [loopback] [link] [memory]
"""

import math
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from benchmarks import contenders, harness
from hydraspeed.files import read_lines

SCRIPT = "benchmarks.trainer_script"


def llama(folder: Path, width: int, layers: int) -> str:
    sizes = {
        "hidden_size": width,
        "intermediate_size": 8 * width // 3 // 64 * 64,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=width // 64, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / str(width))
    return str(folder / str(width))


def run(scratch: Path, side: int, *words: object, link_mbit: int = 0) -> list[dict]:
    """A line for each stage. We are side 0."""
    (out := scratch / f"{side}.jsonl").write_text("")
    program = [SCRIPT] if side else ["hydraspeed", "exec", "--module", SCRIPT]
    harness.launch(*program, str(out), *map(str, words), link_mbit=link_mbit)
    return list(read_lines(out))


def paired(sides: Iterable[list[dict]]) -> list[tuple[dict, dict]]:
    pairs = list(zip(*sides, strict=True))
    if not all(math.isclose(ours["loss"], theirs["loss"], rel_tol=5e-3) for ours, theirs in pairs):
        raise AssertionError(f"DeepSpeed did not train the same: {pairs}")
    return pairs


def speed(scratch: Path, stages: list[int], link_mbit: int, target: float) -> None:
    words, pipes = (
        [llama(scratch, 384, 4), "--stages", *stages],
        [scratch / f"{link_mbit}{each}" for each in "ab"],
    )
    for pipe in pipes:
        os.mkfifo(pipe)
    with (
        pipes[0].open("r+b", buffering=0) as first,
        pipes[1].open("r+b", buffering=0),
        ThreadPoolExecutor() as pool,
    ):
        first.write(b".")
        jobs = [
            pool.submit(
                run, scratch, side, *words, "--turns", pipes[side], pipes[1 - side], link_mbit=link_mbit
            )
            for side in (0, 1)
        ]
        pairs = paired(job.result() for job in jobs)
    harness.say(f"Speed against DeepSpeed, {f'{link_mbit} Mbit/s' if link_mbit else 'loopback'}")
    for ours, theirs in pairs:
        times = (f"{1e3 * statistics.median(each['seconds']):.0f} ms" for each in (ours, theirs))
        ratios = [b / a for a, b in zip(ours["seconds"], theirs["seconds"], strict=True)]
        harness.report(f"stage {ours['stage']} ({', and '.join(times)})", ratios, at_least=target)


def memory(scratch: Path) -> None:
    # Or freed tensors would stay in the heap, and count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    model = llama(scratch, 1024, 12)
    harness.say("A rank's peak of memory against DeepSpeed's, from loading 150M parameters to the third step")
    for stage, flag in [*((each, "") for each in range(4)), (2, "lora"), (3, "lora"), (2, "offload")]:
        words = "--stages", stage, "--mbs=1", "--length=32", "--steps=3", *[f"--{flag}=1"] * bool(flag)
        [(ours, theirs)] = paired(run(scratch, side, model, *words) for side in (0, 1))
        label = f"stage {stage} {flag} ({ours['peak_mb']:,.0f} MB, and {theirs['peak_mb']:,.0f})"
        harness.report(label, [ours["peak_mb"] / theirs["peak_mb"]], at_most=1)
    del os.environ["MALLOC_MMAP_THRESHOLD_"]


PARTS = {
    "loopback": lambda scratch: speed(scratch, [0, 1, 2, 3], 0, 1),
    "link": lambda scratch: speed(scratch, [2], 1000, 1.5),
    "memory": memory,
}

if __name__ == "__main__":
    if not contenders.HAS_DEEPSPEED:
        sys.exit(print("Skipped, because DeepSpeed is not installed"))
    with tempfile.TemporaryDirectory() as name:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](Path(name))
