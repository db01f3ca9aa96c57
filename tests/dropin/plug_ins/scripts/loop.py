import accelerate
import torch
from outcome import options, record
from safetensors.torch import save_file
from torch import nn

habits = {"gas": 1, "own_count": 1, "clip": None, "losses": 1, "early_zero": False, "steps": True}
given = options(**habits, bare=False, second=None, resume=None, cpu=False, precision=None)
plugin = accelerate.DeepSpeedPlugin(**given.config) if given.config else None
accelerator = accelerate.Accelerator(
    gradient_accumulation_steps=given.gas,
    deepspeed_plugin=plugin,
    cpu=given.cpu,
    mixed_precision=given.precision,
)
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)))
model.register_parameter("unused", nn.Parameter(torch.ones(3)))
data = torch.utils.data.TensorDataset(torch.randn(20, 6), 9 * torch.randn(20, 6))
loader = torch.utils.data.DataLoader(data, 4 // accelerator.num_processes)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2 * accelerator.num_processes, 0.5)
other = torch.optim.SGD([nn.Parameter(torch.ones(1))])
if given.second:
    accelerator.prepare(*{"together": [model, optimizer, other], "alone": [other]}[given.second], loader)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
if given.resume:
    accelerator.load_state(given.resume)
norms = []
for epoch in range(bool(given.resume), 2):
    for number, (inputs, targets) in enumerate(loader, 1):
        with accelerator.accumulate(model):
            if given.early_zero:
                optimizer.zero_grad()
            for power in range(given.losses):
                backward = torch.Tensor.backward if given.bare and number % 3 else accelerator.backward
                backward((model(inputs) - targets).abs().pow(2 - power).mean() / given.own_count)
            if not given.steps or (number % given.own_count and number < len(loader)):
                continue
            if given.clip and accelerator.sync_gradients:
                first, limit, kind = given.clip
                norms.append(
                    accelerator.clip_grad_norm_(list(model.parameters())[first:], limit, kind).item()
                )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if epoch == 0:
        accelerator.save_state("state")
state = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    save_file(state, "model.safetensors")
record(accelerator, model, norms=norms)
