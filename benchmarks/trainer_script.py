"""A Trainer script in bf16, for DeepSpeed and for `exec`. Rank 0 adds a line for each stage to a file."""

import argparse
import json
import os
import statistics
import tempfile
import time

import accelerate
import deepspeed
import peft
import torch
import transformers
from torch.distributed import ReduceOp

from hydraspeed.dropin.plug_ins.accelerate import amend_states
from hydraspeed.dropin.plug_ins.transformers import amend_arguments
from hydraspeed.tracking.memory import peak_mb

parser = argparse.ArgumentParser()
for name in ("model", "out"):
    parser.add_argument(name)
for name, default in {"mbs": 8, "length": 64, "steps": 16, "lora": 0, "offload": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--stages", type=int, nargs="+")
given = parser.parse_args()
if deepspeed.__git_hash__ != "hydraspeed":
    # Accelerate has no way of its own from CPU ranks to DeepSpeed.
    amend_states(accelerate)
    amend_arguments(transformers.training_args)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


for stage in given.stages:
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    zero |= dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto")
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": False}} if given.offload else {}
    keys = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=os.path.dirname(given.out)),  # noqa: PTH120
        deepspeed=dict.fromkeys(keys.split(), "auto")
        | {"bf16": {"enabled": "auto"}, "zero_optimization": zero},
        bf16=True,
        per_device_train_batch_size=given.mbs,
        max_steps=given.steps,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model)
    if given.lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear"), autocast_adapter_dtype=False
        )
    tokens = torch.randint(512, (2 * given.mbs * given.steps, given.length), generator=torch.Generator())
    data = [{"input_ids": each, "labels": each} for each in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[clock := Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine) and arguments.world_size == 2
    torch.distributed.all_reduce(
        peak := torch.tensor(peak_mb(arguments.device), device=arguments.device), ReduceOp.MAX
    )
    seconds = statistics.median(b - a for a, b in zip(clock.ends[1:], clock.ends[2:], strict=False))
    if arguments.process_index == 0:
        with open(given.out, "a") as file:  # noqa: PTH123
            print(
                json.dumps({"stage": stage, "seconds": seconds, "loss": loss, "peak_mb": peak.item()}),
                file=file,
            )
