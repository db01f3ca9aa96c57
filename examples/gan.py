"""A GAN that learns a ring of points: two models, two optimizers, and an engine for each.

python -m hydraspeed exec --num_gpus 2 examples/gan.py
"""

import torch
from torch import nn
from torch.nn.functional import normalize, softplus

import hydraspeed

STEPS, MBS, NOISE = 300, 64, 8


def engine_for(inputs, outputs, lr):
    model = nn.Sequential(
        nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, outputs)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, betas=(0.5, 0.99))
    config = {"train_micro_batch_size_per_gpu": MBS, "gradient_clipping": 0}
    return hydraspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


torch.manual_seed(0)
generator, critic = engine_for(NOISE, 2, 1e-3), engine_for(2, 1, 4e-3)
torch.manual_seed(generator.global_rank)
for _ in range(STEPS):
    real = 2 * normalize(torch.randn(MBS, 2, device=critic.device))
    fake = generator(torch.randn(MBS, NOISE, device=generator.device))

    critic.backward(softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean())
    critic.step()

    generator.backward(softplus(-critic(fake)).mean())
    generator.step()
    critic.zero_grad()  # The generator's loss has reached the critic too.

if generator.global_rank == 0:
    print(f"The generated points' radius is {fake.norm(dim=1).mean():.2f}, and the ring's is 2.")
