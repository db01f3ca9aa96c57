"""Your own loop, with the library alone. Run it as one process, or as several:

python examples/own_loop.py
torchrun --standalone --nproc-per-node 2 examples/own_loop.py
"""

import torch
import torch.distributed as dist
from torch import nn

import hydraspeed

STEPS, GAS, MBS = 100, 2, 16


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 64), nn.GELU())
        self.total, self.largest = nn.Linear(64, 1), nn.Linear(64, 1)

    def forward(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.trunk(values)
        total_loss = nn.functional.mse_loss(self.total(hidden)[:, 0], values.sum(dim=1))
        largest_loss = nn.functional.mse_loss(self.largest(hidden)[:, 0], values.amax(dim=1))
        return total_loss, largest_loss


model = TwoHeads()
engine, *_ = hydraspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    config={
        "train_micro_batch_size_per_gpu": MBS,
        "gradient_accumulation_steps": GAS,
        "communication_data_type": "fp16",
    },
)

torch.manual_seed(dist.get_rank())
for micro_step in range(1, STEPS * GAS + 1):
    first, second = engine(torch.randn(MBS, 4, device=engine.device))
    engine.backward(first, retain_graph=True)
    engine.backward(second)
    engine.step()
    if dist.get_rank() == 0 and micro_step % (25 * GAS) == 0:
        print(f"step {engine.global_steps}: losses {first.item():.3f} and {second.item():.3f}")

weights = engine.full_state_dict()
if dist.get_rank() == 0:
    print(f"{len(weights)} tensors, ready for torch.save")
