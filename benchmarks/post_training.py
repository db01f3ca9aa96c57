"""DPO and GRPO on SmolLM2-135M and two ranks, against TRL's trainers.

python -m benchmarks.post_training [dpo] [grpo] [memory]

After each of TRL's steps comes ours, on the same records. MBS=1,2,4 lists the micro-batch sizes to try for TRL,
PRECISION=bf16 takes that for both, and CASES=lora leaves full fine-tuning out.
"""

import importlib.util
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.chat import MODEL, PEER_ARGUMENTS
from benchmarks.steps import Steps
from hydraspeed.data.order import Order
from hydraspeed.tracking.memory import peak_mb

BATCH = {"dpo": 8, "grpo": 4}
STEPS, UNTIMED, RANK, ANSWERS, NEW_TOKENS = {"dpo": 4, "grpo": 3}, 1, 8, 8, 48
IS_HALF = os.environ.get("PRECISION") == "bf16"


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It never ties, so that we can leave out no answer's pass."""
    return [sum(each) / 1e5 for each in completion_ids]


def write_records(task: str, path: Path) -> None:
    """Passages of Python's own documentation, of 40 to 120 words."""
    from pydoc_data.topics import topics

    draws, words = (
        random.Random(0),
        [each for name in sorted(topics) for each in topics[name].split() if each.isalpha()],
    )

    def said(role: str, lead: str = "") -> list[dict[str, str]]:
        start = draws.randrange(len(words) - 120)
        return [{"role": role, "content": lead + " ".join(words[start : start + draws.randint(40, 120)])}]

    with path.open("w") as file:
        for _ in range(BATCH[task] * STEPS[task]):
            record = {"prompt": said("user", "Explain this: ")}
            record |= {"chosen": said("assistant"), "rejected": said("assistant")} if task == "dpo" else {}
            print(json.dumps(record), file=file)


def our_steps(task: str, case: str, path: str, mbs: int | None = None) -> Steps:
    words = [f"task={task}", f"task.model={MODEL}", f"task.path={path}", "task.val_fraction=0"]
    words += [f"batch.size={BATCH[task]}", "optim.lr=1e-6", "optim.weight_decay=0", "optim.betas=[0.9,0.999]"]
    words += [f"task.lora.rank={RANK}"] if case == "lora" else ["zero.stage=2" if mbs else "zero.stage=1"]
    words += [f"batch.mbs={mbs}"] if mbs else []
    words += ["precision=bf16", "half_weights=true"] if IS_HALF else []
    if task == "grpo":
        words += ["task.rewards=[benchmarks.post_training.reward]", f"task.max_new_tokens={NEW_TOKENS}"]
    return Steps(*words)


def peer_for(task: str, case: str, mbs: int, path: str, scratch: str, **more: Any) -> Any:
    import datasets
    import peft
    import transformers
    import trl

    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    order = Order(len(records), 0)
    datasets.disable_progress_bars()
    # In a file, which precomputing needs.
    ordered = datasets.Dataset.from_list([records[order[each].number] for each in range(len(records))])
    folder = Path(path).with_name(f"data-{os.getppid()}")
    if torch.distributed.get_rank() == 0:
        ordered.save_to_disk(folder)
    torch.distributed.all_reduce(torch.zeros(1))
    # Adapters stay in fp32, and so must weights that are trained in full.
    dtype = torch.bfloat16 if IS_HALF and case == "lora" else torch.float32
    samples = BATCH[task] * (ANSWERS if task == "grpo" else 1)
    arguments = {
        **PEER_ARGUMENTS,
        "output_dir": scratch,
        "model_init_kwargs": {"dtype": dtype},
        "per_device_train_batch_size": mbs,
        "gradient_accumulation_steps": samples // mbs // torch.distributed.get_world_size(),
        "max_steps": STEPS[task],
        "learning_rate": 1e-6,
        "bf16": IS_HALF,
    } | more
    common: dict[str, Any] = {"train_dataset": datasets.load_from_disk(folder)}
    if case == "lora":
        common["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
        )
    if task == "dpo":
        peer = trl.DPOTrainer(
            MODEL, args=trl.DPOConfig(**arguments, train_sampling_strategy="sequential"), **common
        )
    else:
        config = trl.GRPOConfig(**arguments, max_completion_length=NEW_TOKENS, shuffle_dataset=False)
        peer = trl.GRPOTrainer(MODEL, reward, config, **common)
    peer.remove_callback(transformers.PrinterCallback)
    return peer


def race(task: str, case: str, mbs: int, path: str) -> None:
    import transformers

    ours, theirs, own, tokens = our_steps(task, case, path), [], [], []

    class TakingTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self._began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            theirs.append(harness.slowest(self._began))
            own.append(harness.timed(ours.step))
            tokens.append(ours.counts.get("policy", 0) / BATCH[task] / ANSWERS)

    with tempfile.TemporaryDirectory() as scratch:
        peer = peer_for(task, case, mbs, path, scratch)
        peer.add_callback(TakingTurns())
        peer.train()
    its, mine = (statistics.mean(each[UNTIMED:]) for each in (theirs, own))
    harness.report(f"mbs {mbs}: {its:.1f} s against our {mine:.1f} s", [its / mine], at_least=1.5)
    if task == "grpo":
        lengths = [line["completions/mean_length"] for line in peer.state.log_history[: STEPS[task]]]
        harness.report(
            "  the length of our answers against its own", [sum(tokens) / sum(lengths)], at_least=0.95
        )
    ours.engine.close()


def hold(side: str, case: str, mbs: int, path: str) -> None:
    """Three steps of DPO. Rank 0 writes the highest peak beside the records."""
    if side == "ours":
        steps = our_steps("dpo", case, path, mbs)
        for _ in range(3):
            steps.step()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            peer_for(
                "dpo", case, mbs, path, scratch, max_steps=3, precompute_ref_log_probs=side == "precomputed"
            ).train()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.distributed.all_reduce(peak := torch.tensor(peak_mb(device)), torch.distributed.ReduceOp.MAX)
    if torch.distributed.get_rank() == 0:
        Path(path).with_name("peak").write_text(str(peak.item()))


def main(part: str, path: Path) -> None:
    write_records("grpo" if part == "grpo" else "dpo", path)
    sizes = os.environ.get("MBS", "1,2,4").split(",")
    for case in os.environ.get("CASES", "lora,full").split(","):
        precision = "bf16" if IS_HALF else "fp32"
        harness.say(
            f"{part}, {case}, {precision}: {'peak memory' if part == 'memory' else 'speed'} against TRL at"
        )
        for mbs in sizes:
            if part != "memory":
                harness.launch("benchmarks.post_training", "race", part, case, mbs, str(path))
                continue
            peaks = {}
            for side in ("ours", "TRL", *["precomputed"] * (case == "full")):
                harness.launch("benchmarks.post_training", "hold", side, case, mbs, str(path))
                peaks[side] = float(path.with_name("peak").read_text())
            for side in list(peaks)[1:]:
                label = f"mbs {mbs}, {side}: our {peaks['ours']:,.0f} MB against {peaks[side]:,.0f}"
                harness.report(label, [peaks["ours"] / peaks[side]], at_most=1)


if __name__ == "__main__":
    if not all(map(importlib.util.find_spec, ("peft", "datasets", "trl"))):
        harness.say("Skipped post-training: it needs peft, datasets and trl.")
    elif harness.is_rank():
        harness.join()
        work, first, case, mbs, path = sys.argv[1:]
        {"race": race, "hold": hold}[work](first, case, int(mbs), path)
    else:
        for name in sys.argv[1:] or ("dpo", "grpo", "memory"):
            with tempfile.TemporaryDirectory() as folder:
                main(name, Path(folder) / "records.jsonl")
