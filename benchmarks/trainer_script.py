"""A Trainer script in bf16, for DeepSpeed and for `exec`. Rank 0 adds a line for each stage to a file."""

import argparse
import json
import os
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
for name in ("out", "model"):
    parser.add_argument(name)
for name, default in {"mbs": 8, "length": 64, "steps": 64, "lora": 0, "offload": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--stages", type=int, nargs="+")
parser.add_argument("--turns", nargs=2, default=[], help="the pipes that bring and pass on the token")
given = parser.parse_args()
if deepspeed.__git_hash__ != "hydraspeed":
    # Accelerate has no way of its own from CPU ranks to DeepSpeed.
    amend_states(accelerate)
    amend_arguments(transformers.training_args)


class Turns(transformers.TrainerCallback):
    """Two jobs hand a token back and forth, so that the machine's drift is the same for both."""

    STEPS = 4

    def __init__(self):
        self.pipes = [os.open(each, os.O_RDWR) for each in given.turns if torch.distributed.get_rank() == 0]
        self.seconds = []

    def on_step_begin(self, args, state, control, **_):
        if state.global_step % self.STEPS == 0:
            if self.pipes:
                os.read(self.pipes[0], 1)
            torch.distributed.all_reduce(torch.zeros(1, device=args.device))

    def on_step_end(self, args, state, control, **_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        # The untimed step leaves as much under way as the last timed one will.
        if state.global_step % self.STEPS == 1:
            self.began = time.perf_counter()
        elif state.global_step % self.STEPS == 0:
            self.seconds.append((time.perf_counter() - self.began) / (self.STEPS - 1))
            if self.pipes:
                time.sleep(0.2)
                os.write(self.pipes[1], b".")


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
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[turns := Turns()])
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine) and arguments.world_size == 2
    torch.distributed.all_reduce(
        peak := torch.tensor(peak_mb(arguments.device), device=arguments.device), ReduceOp.MAX
    )
    if arguments.process_index == 0:
        with open(given.out, "a") as file:  # noqa: PTH123
            print(
                json.dumps(
                    {"stage": stage, "seconds": turns.seconds[1:], "loss": loss, "peak_mb": peak.item()}
                ),
                file=file,
            )
