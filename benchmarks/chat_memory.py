"""What fine-tuning holds: at ten times the records, for a model that loads in shards, and in a LoRA checkpoint.

python -m benchmarks.chat_memory [records] [shards] [quantized] [checkpoint]
"""

import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness
from benchmarks.chat import MODEL

_ONE_STEP = ("task=hf_lm", "trainer.steps=1", "trainer.eval_samples=0", "batch.size=4")
# The highest peak of any process that the command starts, in MB.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)"
)


def peak_mb(scratch: Path, *words: object) -> float:
    variables = (
        os.environ
        | harness.ENVIRONMENT
        | {
            "XDG_CACHE_HOME": str(scratch),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        }
    )
    command = [sys.executable, "-c", _PEAK, sys.executable, "-m", "hydraspeed", *map(str, words)]
    return float(subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout)


def save_model(folder: Path, width: int, layers: int) -> Path:
    import transformers

    shape = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    config = transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **shape)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def write_chats(path: Path, count: int, words: int) -> Path:
    draw, vocabulary = (
        random.Random(0),
        [word for word in (harness.ROOT / "README.md").read_text().split() if word.isalpha()],
    )
    with path.open("w") as file:
        for _ in range(count):
            turns = [
                {"role": role, "content": " ".join(draw.choices(vocabulary, k=words))}
                for role in ("user", "assistant")
            ]
            print(json.dumps({"messages": turns}), file=file)
    return path


def size_mb(path: Path) -> float:
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file()) / 1e6


def records(scratch: Path) -> None:
    command = [*_ONE_STEP, f"task.model={save_model(scratch / 'tiny', 16, 2)}"]
    files = [write_chats(scratch / f"{count}.jsonl", count, 100) for count in (5_000, 50_000)]
    added, shares = size_mb(files[1]) - size_mb(files[0]), []
    for number in range(3):
        # A cache of its own, so that each round tokenises.
        (folder := scratch / str(number)).mkdir()
        small, big = (
            peak_mb(folder, *command, f"task.path={path}", f"output_dir={folder / path.stem}")
            for path in files
        )
        shares.append((big - small) / added)
    harness.report(f"more memory, against {added:.0f} MB more conversations", shares, at_most=0.1)


def shards(scratch: Path) -> None:
    tiny, large = save_model(scratch / "tiny", 16, 2), save_model(scratch / "large", 768, 24)
    command = [*_ONE_STEP, f"task.path={write_chats(scratch / 'short.jsonl', 8, 3)}"]
    command += ["zero.stage=3", "launch.ranks_per_node=4", "task.lora.rank=8"]
    peaks = {
        model: (
            peak_mb(scratch, *command, f"task.model={model}", f"output_dir={model}.run"),
            peak_mb(scratch, "export", f"{model}.run", f"{model}.out", "--merge"),
        )
        for model in (tiny, large)
    }
    whole = size_mb(scratch / "large.out" / "model.safetensors")
    for number, name in enumerate(("a rank's peak at stage 3 on 4 ranks", "the peak of export --merge")):
        harness.report(
            f"{name}, against {whole:,.0f} MB of weights",
            [(peaks[large][number] - peaks[tiny][number]) / whole],
        )


def quantized(scratch: Path) -> None:
    tiny, large = save_model(scratch / "tiny", 16, 2), save_model(scratch / "large", 768, 48)
    command = [*_ONE_STEP, f"task.path={write_chats(scratch / 'short.jsonl', 8, 3)}", "backward=recompute"]
    command += ["task.lora.rank=2", "task.quantize=nf4"]
    small, big = (
        peak_mb(scratch, *command, f"task.model={each}", f"output_dir={each}.run") for each in (tiny, large)
    )
    stored = size_mb(large / "model.safetensors")
    harness.report(
        f"a rank's peak with QLoRA, against {stored:,.0f} MB of weights in bf16",
        [(big - small) / stored],
        at_most=1,
    )


def checkpoint(scratch: Path) -> None:
    command = [*_ONE_STEP, f"task.path={write_chats(scratch / 'short.jsonl', 8, 3)}", f"task.model={MODEL}"]
    for name, rank in (("lora", 8), ("full", "null")):
        peak_mb(scratch, *command, f"task.lora.rank={rank}", f"output_dir={scratch / name}")
    lora, full = (size_mb(scratch / name / "checkpoints") for name in ("lora", "full"))
    harness.report(
        f"a checkpoint at rank 8, {lora:.0f} MB against {full:,.0f} MB", [lora / full], at_most=0.05
    )


if __name__ == "__main__":
    if importlib.util.find_spec("peft") is None:
        harness.say("Skipped the memory of fine-tuning: it needs peft.")
    else:
        parts = {each.__name__: each for each in (records, shards, quantized, checkpoint)}
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as folder:
                parts[name](Path(folder))
