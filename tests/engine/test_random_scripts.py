"""Draws small models and scripts, and holds them against plain PyTorch on the whole batch."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from tests.engine.cases import Block, Loop
from tests.engine.optimizers import Lamb
from tests.engine.oracle import MODES

BLOCKS = 4
block_numbers = st.integers(0, BLOCKS - 1)
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2, momentum=0.5, weight_decay=0.05),
    "adam": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "lamb": Lamb,
}


class Model(nn.Module):
    def __init__(self, tied, frozen, hooked):
        super().__init__()
        self.entry, self.exit = nn.Linear(20, 20), nn.Linear(20, 20)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.scale = nn.Parameter(torch.ones(()))
        for first, second in tied:
            self.blocks[first].linear.weight = self.blocks[second].linear.weight
        for number in hooked:
            self.blocks[number].gain.register_hook(lambda gradient: gradient * -2)
        for number in frozen:
            self.blocks[number].requires_grad_(False)

    def forward(self, x, route):
        """The route may leave blocks out, and repeat them."""
        x = self.entry(x)
        for number, reentrant in route:
            block = self.blocks[number]
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        self.hidden = x
        return self.exit(x) * self.scale


class Actions:
    """What a script may do in a micro-batch. Each takes a route and a block's number."""

    def __init__(self, loop):
        self.loop, self.model = loop, loop.model

    def loss(self, route):
        return mse_loss(self.model(self.loop.x, route), self.loop.y)

    def backward(self, route, number):
        self.loop.backward(self.loss(route))

    def bare_backward(self, route, number):
        self.loop.bare_backward(self.loss(route))

    def retained(self, route, number):
        self.loop.backward(self.loss(route), retain_graph=True)
        self.loop.backward(self.model.hidden.square().mean())

    def two_forwards(self, route, number):
        for loss in [self.loss(route), self.loss(route[::-1])]:
            self.loop.backward(loss)

    def penalty(self, route, number):
        self.loop.backward(0.01 * self.model.blocks[number].gain.square().sum() + self.loss(route))

    def evaluate(self, route, number):
        with torch.no_grad():
            self.loss([(each, None) for each, _ in route])

    def zero_grad(self, route, number):
        [self.model, self.loop.optimizer, self.model.blocks[number], self.model.exit][number].zero_grad()

    def clip(self, route, number):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)

    def toggle(self, route, number):
        block = self.model.blocks[number]
        block.requires_grad_(not block.gain.requires_grad)

    def edit(self, route, number):
        self.model.blocks[number].linear.weight.data.clamp_(-0.15, 0.15)


routes = st.lists(st.tuples(block_numbers, st.sampled_from([None, None, True, False])), max_size=4)
names = [name for name in vars(Actions) if not name.startswith("_") and name != "loss"]
micro_batches = st.lists(st.tuples(st.sampled_from(names), routes, block_numbers), min_size=1, max_size=4)
scripts = st.fixed_dictionaries(
    {
        "tied": st.lists(st.tuples(block_numbers, block_numbers), max_size=1),
        "frozen": st.sets(block_numbers, max_size=2),
        "hooked": st.sets(block_numbers, max_size=2),
        "optimizer": st.sampled_from(list(OPTIMIZERS)),
        "gas": st.integers(1, 3),
        "micro_batches": st.lists(micro_batches, min_size=3, max_size=6),
    }
)


def run(mode, script):
    torch.manual_seed(0)
    model = Model(script["tied"], script["frozen"], script["hooked"])
    loop = Loop(mode).start(model, OPTIMIZERS[script["optimizer"]](model.parameters()), gas=script["gas"])
    actions = Actions(loop)
    for micro_batch in script["micro_batches"]:
        for name, route, number in micro_batch:
            getattr(actions, name)(route, number)
        loop.step()
    return dict(loop.weights())


@pytest.mark.parametrize(("size", "examples"), [(2, 8), pytest.param(3, 30, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", MODES)
def test_any_script_gives_the_oracle(ranks, mode, size, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), print_blob=False)
    @given(scripts)
    def check(script):
        expected = run(None, script)
        for weights in ranks(size).run(run, mode, script):
            torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)

    check()
