"""The script that DeepSpeed's tuner launches: the `Small` task in a DeepSpeed loop."""

import argparse

import deepspeed
import torch

from benchmarks.tasks import Small

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.add_argument("--mbs", type=int)
parser.add_argument("--gas", type=int)
arguments = deepspeed.add_config_arguments(parser).parse_args()

task = Small()
model = task.build_model()
engine, *_ = deepspeed.initialize(
    args=arguments, model=model, optimizer=torch.optim.AdamW(model.parameters())
)
# The tuner ends the process once it has timed its steps.
while engine.global_steps < 50:
    batch = [torch.randn(engine.train_micro_batch_size_per_gpu(), 64, device=engine.device)]
    engine.backward(task.losses(engine, batch)["error"])
    engine.step()
