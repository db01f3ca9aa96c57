"""Wrote each release's `engine/`, as `torchrun --nproc-per-node 2 engine_script.py`."""

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import hydraspeed

MODES = ("0", "1", "2", "3", "1+offload", "2+offload", "3+offload")


class OwnAdam(torch.optim.Adam):
    """That release cut any elementwise optimizer's state into flat shards."""


RUNS = {**{mode: (mode, torch.optim.AdamW) for mode in MODES}, "2-own-optimizer": ("2", OwnAdam)}


def start(mode, optimizer_class, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 17), nn.Dropout(0.2), nn.Linear(17, 17), nn.Tanh(), nn.Linear(17, 3))
    model[0].bias.requires_grad_(False)
    temperature = torch.ones((), requires_grad=True)
    zero = {"stage": int(mode[0])} | ({"offload_optimizer": {"device": "cpu"}} if "+" in mode else {})
    config = {"zero_optimization": zero, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}
    optimizer = optimizer_class([*model.parameters(), temperature], lr=0.01, eps=1e-4)
    return hydraspeed.initialize(model=model, optimizer=optimizer, config=config)[0], temperature


def train(engine, temperature, steps):
    while engine.global_steps < steps:
        generator = torch.Generator().manual_seed(10 * engine.global_steps + dist.get_rank())
        inputs = torch.randn(4, 3, generator=generator)
        engine.backward((engine(inputs) * temperature - inputs).square().mean())
        engine.step()
    return engine.full_state_dict() | {"temperature": temperature.detach()}


if __name__ == "__main__":
    for name, run in RUNS.items():
        engine, temperature = start(*run, seed=0)
        train(engine, temperature, 3)
        engine.save_checkpoint("engine", name, {"name": name}, save_latest=False)
        weights = train(engine, temperature, 6)
        if dist.get_rank() == 0:
            save_file(weights, f"engine/{name}.safetensors")
