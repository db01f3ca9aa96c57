"""How close `plan` comes to real runs, and what it costs.

python -m benchmarks.plan [accuracy] [large]
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import psutil

from benchmarks import harness, live_tensors
from hydraspeed.files import read_lines

OWN_CONF = ["--config-dir", str(Path(__file__).parent / "conf")]
LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


def cases(scratch: Path) -> dict[str, list[str]]:
    llama = ["task=hf_lm", f"task.model={scratch / 'llama'}", "batch.size=12", "batch.mbs=2"]
    lm = ["task.width=384", "task.heads=6", "batch.size=24", "batch.mbs=4"]
    return {
        "lm": lm,
        "lm, half weights, int8 wire": [*lm, "precision=bf16", "half_weights=true", "comm=int8"],
        "Llama": llama,
        "Llama with LoRA": [*llama, "task.lora.rank=8"],
        "convolutional net": [*OWN_CONF, "task=convolutional", "batch.size=32", "batch.mbs=8"],
    }


def save_byte_tokenizer(folder: Path) -> int:
    """Returns the size of its vocabulary."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {
        token: number for number, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])
    }
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return len(vocabulary)


def save_llama(folder: Path, width: int = 384, layers: int = 6) -> None:
    """Of 12 million parameters as it stands, with a tokenizer of bytes."""
    import transformers

    save_byte_tokenizer(folder)
    shape = {
        "hidden_size": width,
        "intermediate_size": width * 8 // 3,
        "num_hidden_layers": layers,
        "num_attention_heads": 6,
    }
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=2048)).save_pretrained(folder)


def start_plan(*words: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "hydraspeed", "plan", "--json", *words]
    variables = os.environ | harness.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def accuracy(scratch: Path) -> None:
    save_llama(scratch / "llama")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    plans = {name: json.loads(start_plan(*words).communicate()[0]) for name, words in cases(scratch).items()}
    (scratch / "plans.json").write_text(json.dumps(plans))
    harness.launch("benchmarks.plan", str(scratch))


def compare_with_runs(scratch: Path) -> None:
    harness.join()
    for number, (name, plan) in enumerate(json.loads((scratch / "plans.json").read_text()).items()):
        peaks, sent = [], []
        for row in plan["rows"]:
            folder = scratch / f"run-{number}-{len(peaks)}"
            way = [f"zero.stage={row['zero_stage']}", f"backward.recompute={row['recompute']}"]
            short = ["trainer.steps=2", "trainer.eval_samples=0", f"output_dir={folder}"]
            peaks.append(row["memory_mb"] / live_tensors.peak_mb(*cases(scratch)[name], *way, *short))
            sent.append(row["bytes_sent"] / list(read_lines(folder / "metrics.jsonl"))[-1]["comm/bytes"])
        harness.say(
            f"{name}: predicted peak over measured, by stage: {' '.join(f'{each:.2f}' for each in peaks)}"
        )
        harness.report("the peak's largest error", [max(abs(each - 1) for each in peaks)], at_most=0.1)
        harness.report("the bytes' largest error", [max(abs(each - 1) for each in sent)], at_most=0.02)


def large(scratch: Path) -> None:
    (scratch / "config.json").write_text(json.dumps(LLAMA_7B))
    cluster = ["launch=slurm", "launch.nodes=8", "launch.gpus_per_node=h100:8", "precision=bf16"]
    began, peak = time.perf_counter(), 0
    process = start_plan("task=hf_lm", f"task.model={scratch}", "batch.size=1024", "batch.mbs=1", *cluster)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.2)
    seconds, plan = time.perf_counter() - began, json.loads(process.communicate()[0])
    harness.say(f"A plan for {plan['parameters']:,} parameters on 64 ranks, from the config alone")
    harness.report("seconds", [seconds], at_most=15)
    harness.report("GB resident, in all its processes", [peak / 2**30], at_most=3)


if __name__ == "__main__":
    if harness.is_rank():
        compare_with_runs(Path(sys.argv[1]))
    else:
        for part in sys.argv[1:] or ("accuracy", "large"):
            with tempfile.TemporaryDirectory() as folder:
                {"accuracy": accuracy, "large": large}[part](Path(folder))
