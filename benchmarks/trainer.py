"""One Trainer script in bf16 on two ranks, under `exec` and under DeepSpeed, in launches that take turns.

python -m benchmarks.trainer [loopback] [link] [memory]
"""

import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks import contenders, harness
from hydraspeed.files import read_lines

SCRIPT = "benchmarks.trainer_script"
ROUNDS = 4


def llama(folder: Path, width: int, layers: int) -> str:
    sizes = {
        "hidden_size": width,
        "intermediate_size": 8 * width // 3 // 64 * 64,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=width // 64, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / str(width))
    return str(folder / str(width))


def both(
    scratch: Path, model: str, *words: object, first: int = 0, link_mbit: int = 0
) -> list[tuple[dict, dict]]:
    """Our line and DeepSpeed's, for each stage."""
    programs, found = [("hydraspeed", "exec", "--module", SCRIPT), (SCRIPT,)], {}
    for number in (first, 1 - first):
        (out := scratch / "lines.jsonl").write_text("")
        harness.launch(*programs[number], model, str(out), *map(str, words), link_mbit=link_mbit)
        found[number] = list(read_lines(out))
    pairs = list(zip(found[0], found[1], strict=True))
    if not all(math.isclose(ours["loss"], theirs["loss"], rel_tol=5e-3) for ours, theirs in pairs):
        raise AssertionError(f"DeepSpeed did not train the same: {pairs}")
    return pairs


def speed(scratch: Path, stages: list[int], link_mbit: int, target: float) -> None:
    model = llama(scratch, 384, 4)
    rounds = [
        both(scratch, model, "--stages", *stages, first=n % 2, link_mbit=link_mbit) for n in range(ROUNDS)
    ]
    harness.say(f"Speed against DeepSpeed, {f'{link_mbit} Mbit/s' if link_mbit else 'loopback'}")
    for pairs in zip(*rounds, strict=True):
        ours, theirs = (
            1e3 * statistics.median(each["seconds"] for each in side) for side in zip(*pairs, strict=True)
        )
        label = f"stage {pairs[0][0]['stage']} ({ours:.0f} ms, and {theirs:.0f})"
        harness.report(label, [b["seconds"] / a["seconds"] for a, b in pairs], at_least=target)


def memory(scratch: Path) -> None:
    # Or freed tensors would stay in the heap, and count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    model = llama(scratch, 1024, 12)
    harness.say("A rank's peak of memory against DeepSpeed's, from loading 150M parameters to the third step")
    for stage, flag in [*((each, "") for each in range(4)), (2, "lora"), (3, "lora"), (2, "offload")]:
        words = "--stages", stage, "--mbs=1", "--length=32", "--steps=3", *[f"--{flag}=1"] * bool(flag)
        [(ours, theirs)] = both(scratch, model, *words)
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
