"""Sparse gradients give what dense ones give."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.engine.oracle import (
    STAGES,
    assert_identical,
    assert_like_oracle,
    build,
    oracle,
    sgd,
    through_engine,
)

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.5),
    "momentum_and_decay": sgd,
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, eps=1e-3),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
}


class Tables(nn.Module):
    def __init__(self, sparse=True, head=True):
        super().__init__()
        self.words = nn.Embedding(50, 6, padding_idx=0, sparse=sparse)
        self.bags = nn.EmbeddingBag(40, 6, sparse=sparse)
        self.tied = nn.Embedding(9, 6, sparse=sparse)
        self.idle = nn.Embedding(5, 6, sparse=sparse)
        self.head = nn.Linear(6, 6) if head else nn.Identity()

    def forward(self, rows, with_bags):
        hidden = self.words(rows).sum(1) + self.tied(rows[:, 0] % 9)
        if with_bags:
            hidden = hidden + self.bags(rows % 40)
        return self.head(hidden).sin().mean(), (hidden @ self.tied.weight.T).cos().mean()


def script(engine, step, rank, micro):
    rows = torch.randint(50, (3, 5), generator=torch.Generator().manual_seed(step * 100 + rank * 10 + micro))
    rows[:, 1], rows[0, 2] = rows[0, 0].item(), 0
    # In one step, rank 1 has only padding, and so no rows.
    first, second = engine(rows * ((step, rank) != (1, 1)), with_bags=rank == 0)
    engine.backward(first, retain_graph=True)
    engine.backward(second)


@pytest.mark.covering(2)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("size", "gas"), [(1, 2), (2, 1), (3, 2)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_equals_the_dense_oracle(ranks, optimizer, size, gas, stage):
    options = {"make_optimizer": OPTIMIZERS[optimizer], "gas": gas}
    states = ranks(size).run(
        through_engine, script, model_class=Tables, gradient_clipping=0.2, stage=stage, **options
    )
    assert_identical(states)
    torch.testing.assert_close(
        states[0], dict(oracle(script, size, partial(Tables, False), clip=0.2, **options))
    )


@pytest.mark.parametrize(
    "config",
    [
        {"communication_data_type": "fp16"},
        {"communication_data_type": "bf16"},
        {"communication_data_type": "int8"},
        {"communication_data_type": "fp16", "prescale_gradients": True},
        {"communication_data_type": "fp16", "gradient_predivide_factor": 8},
    ],
)
def test_wire_options_only_round(ranks, config):
    options = {"model_class": Tables, "make_optimizer": OPTIMIZERS["sgd"]}
    state = assert_like_oracle(ranks(2), script, tolerance=5e-3, **options, **config)
    assert not torch.equal(
        state["words.weight"], ranks(2).run(through_engine, script, **options)[0]["words.weight"]
    )


def test_sparse_adam(ranks):
    def first_loss_only(engine, step, rank, micro):
        engine.backward(engine(torch.tensor([[1, 2 + step, 7 + rank]]), with_bags=True)[0])

    def adam(parameters):
        return torch.optim.SparseAdam(list(parameters), lr=0.01, eps=1e-3)

    assert_like_oracle(
        ranks(2), first_loss_only, model_class=partial(Tables, head=False), make_optimizer=adam
    )


@pytest.mark.parametrize(("optimizer", "sparse"), [("sgd", True), ("adagrad", True), ("adamw", False)])
def test_the_optimizer_gets_them_sparse_if_it_takes_them_so(ranks, optimizer, sparse):
    def work():
        engine, seen = build(Tables, OPTIMIZERS[optimizer]), []
        engine.optimizer.register_step_pre_hook(
            lambda *_: seen.append(engine.module.words.weight.grad.is_sparse)
        )
        script(engine, 0, dist.get_rank(), 0)
        engine.step()
        return seen

    assert ranks(2).run(work) == [[sparse], [sparse]]
