"""Under srun: prints what this host's network card sends in a step at stage 3, fully sharded and by node."""

import psutil
import torch
import torch.distributed as dist

import hydraspeed
from hydraspeed.tasks.gpt import GPT

GAS, STEPS = 4, 2


def sent():
    dist.barrier()
    return psutil.net_io_counters(pernic=True)["eth1"].bytes_sent


for shard_size in (4, 2):
    model = GPT(256, 16, 4, 4, 128, 0.0, True)
    config = {
        "gradient_accumulation_steps": GAS,
        "zero_optimization": {"stage": 3, "mics_shard_size": shard_size},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine = hydraspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for number in range((1 + STEPS) * GAS):
        if number == GAS:
            before = sent()
        engine.backward(engine(torch.randint(256, (1, 16))).square().mean())
        engine.step()
    after = sent()
    if engine.local_rank == 0:
        print(f"groups of {shard_size}: {(after - before) // STEPS}\n", end="", flush=True)
