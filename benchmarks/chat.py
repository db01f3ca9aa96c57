"""Fine-tuning a chat model on two ranks, against the Hugging Face Trainer and TRL's SFTTrainer.

CHATS=chats.jsonl python -m benchmarks.chat [full] [lora]

After each of a peer's steps comes ours, on the same conversations. The peer gets tokens and labels that are made
here, without hydraspeed, so equal losses also check which tokens we train on.
"""

import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch

from benchmarks import harness
from benchmarks.steps import Steps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(os.environ.get("CHATS", harness.ROOT.parent / "shared" / "data" / "chats.jsonl")).absolute()
BATCH, STEPS, RANK = 16, 6, 8
# A process's heap still grows in its second step, beside the optimizer's new state.
UNTIMED = 2
RATES = {"full": 2e-5, "lora": 2e-4}
OURS = {"full": ["zero.stage=1"], "lora": [f"task.lora.rank={RANK}"]}
# Each with its mbs, and the ratio that is wanted. The Trainer is quickest at mbs 1 or 2.
PEERS = {
    "full": [("Trainer", 1, 1.5), ("Trainer", 2, 1.5), ("Trainer", 4, 1.6), ("SFTTrainer", 1, None)],
    "lora": [("Trainer", 1, 1.3), ("Trainer", 2, 1.3), ("SFTTrainer", 1, None)],
}
PEER_ARGUMENTS = {
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch_fused",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
    "ddp_find_unused_parameters": False,
    "gradient_checkpointing": False,
}


def labelled(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    def tokens(count: int, **options: Any) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    inputs = tokens(len(messages))
    labels = [-100] * len(inputs)
    for number in (number for number, each in enumerate(messages) if each["role"] == "assistant"):
        start = len(tokens(number, add_generation_prompt=True))
        end = inputs.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = inputs[start:end]
    return {"input_ids": inputs[:2048], "labels": labels[:2048]}


def peer_for(name: str, case: str, mbs: int, ours: Steps, callback: Any, scratch: str) -> Any:
    import datasets
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if case == "lora":
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, config)
        model.base_model.model.load_state_dict(ours.engine.model.state_dict())
    chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
    samples = [labelled(tokenizer, chats[ours.order[position].number]) for position in range(BATCH * STEPS)]
    arguments = {
        **PEER_ARGUMENTS,
        "output_dir": scratch,
        "per_device_train_batch_size": mbs,
        "gradient_accumulation_steps": BATCH // mbs // ours.world.size,
        "train_sampling_strategy": "sequential",
        "max_steps": STEPS,
        "learning_rate": RATES[case],
        "bf16": False,
    }
    common = {"train_dataset": datasets.Dataset.from_list(samples), "callbacks": [callback]}
    if name == "Trainer":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, **common)
    import trl

    # Its chunked loss also leaves out the logits that do not count. Its packing needs FlashAttention.
    config = trl.SFTConfig(**arguments, max_length=2048, loss_type="chunked_nll", shuffle_dataset=False)
    return trl.SFTTrainer(model, config, processing_class=tokenizer, **common)


def race(case: str, name: str, mbs: int, wanted: float | None) -> None:
    import transformers

    settings = [f"task.model={MODEL}", f"task.path={CHATS}", "task.val_fraction=0", f"batch.size={BATCH}"]
    ours = Steps(
        "task=hf_lm",
        *settings,
        f"optim.lr={RATES[case]}",
        "optim.weight_decay=0",
        "optim.betas=[0.9,0.999]",
        *OURS[case],
    )
    theirs, own, losses = [], [], []

    class TakingTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self._began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            theirs.append(harness.slowest(self._began))
            own.append(harness.timed(ours.step))
            losses.append(ours.loss)

    with tempfile.TemporaryDirectory() as scratch:
        peer = peer_for(name, case, mbs, ours, TakingTurns(), scratch)
        peer.remove_callback(transformers.PrinterCallback)
        peer.train()
    logged = [line["loss"] for line in peer.state.log_history if "loss" in line]
    its, mine = (statistics.mean(each[UNTIMED:]) for each in (theirs, own))
    harness.report(f"{name}, mbs {mbs}: {its:.1f} s against our {mine:.1f} s", [its / mine], at_least=wanted)
    harness.report(
        "  the largest difference in a step's loss",
        [max(abs(a - b) for a, b in zip(logged, losses, strict=True))],
        at_most=1e-3,
    )
    ours.engine.close()


if __name__ == "__main__":
    if not CHATS.is_file() or not all(map(importlib.util.find_spec, ("peft", "datasets", "trl"))):
        harness.say(
            "Skipped the chats: it needs peft, datasets and trl, and CHATS set to a JSON Lines file of messages."
        )
    elif not harness.is_rank():
        for case in sys.argv[1:] or PEERS:
            harness.say(f"Steps of {BATCH} conversations in fp32, {case}. Speed against")
            for number in range(len(PEERS[case])):
                # Anew for each, since accelerate keeps its settings in globals.
                harness.launch("benchmarks.chat", case, str(number))
    else:
        harness.join()
        race(sys.argv[1], *PEERS[sys.argv[1]][int(sys.argv[2])])
