"""Calls that all ranks make, with arguments, configs, models or state that do not go together."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hydraspeed
from hydraspeed.errors import CheckpointError, ConfigError
from tests.engine.cases import MODES, Net, case
from tests.engine.optimizers import Lamb
from tests.engine.oracle import build, zero_config
from tests.engine.test_backward import summed


def adam(net, **options):
    return torch.optim.Adam(net.parameters(), **{"lr": 0.01, "eps": 1e-3} | options)


def warm(optimizer):
    for each in optimizer.param_groups[0]["params"]:
        each.grad = torch.ones_like(each)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def in_other_order(rank):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("ab", "ba")[rank]})


def from_first_rank(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            lambda net, rank: {"config": {"gradient_accumulation_steps": 1 + rank}},
            "accumulation_steps is 1 on rank 0, but 2",
        ),
        (
            lambda net, rank: {"config": {"zero_optimization": {"stage": 3 * rank}}},
            "stage is 0 on rank 0, but 3",
        ),
        (lambda net, rank: {"config": {"gradient_clipping": 1 + rank}}, "clip_norm"),
        (lambda net, rank: {"config": {"reduce_bucket_mb": 1 + rank}}, "bucket_mb=2"),
        (lambda net, rank: {"config": {"gradient_clipping": [1, "much"][rank]}}, "gradient_clipping"),
        (
            lambda net, rank: {"config": {"train_batch_size": 2}, "training_data": range(4 + rank)},
            "length of training_data",
        ),
        (lambda net, rank: {"optimizer": adam(net, lr=0.1 + rank)}, "lr in the optimizer's group 0"),
        (lambda net, rank: {"optimizer": [adam(net), Lamb(net.parameters())][rank]}, "optimizer's class"),
        (lambda net, rank: {"optimizer": adam([net, net.a][rank])}, "group of b.weight"),
        (lambda net, rank: {"optimizer": adam(net) if rank else warm(adam(net))}, "state for a.weight"),
        (lambda net, rank: {"optimizer": adam(copy.deepcopy(net))}, "another copy of the model"),
        (lambda net, rank: {"model": in_other_order(rank), "optimizer": None}, "is a.weight .* but b.weight"),
        (
            lambda net, rank: {"lr_scheduler": torch.optim.lr_scheduler.StepLR(adam(net), 1)},
            "another optimizer",
        ),
    ],
)
def test_initialize_refuses_on_all_ranks(ranks, arguments, expected):
    def call():
        net = Net()
        with pytest.raises(ConfigError, match=expected):
            hydraspeed.initialize(
                **{"model": net, "optimizer": adam(net), "config": {}} | arguments(net, dist.get_rank())
            )

    ranks(2).run(call)


@case(refused=MODES, match="has a gradient, but nothing that the optimizer holds", nets=[Net])
def test_an_optimizer_for_a_replaced_layer(loop, net):
    optimizer = adam(net.b)
    net.b = nn.Linear(20, 20)
    loop.start(net, optimizer).train(1)


@case(nets=[Net])
def test_an_optimizer_that_holds_only_a_prompt(loop, net):
    prompt = torch.zeros(20, requires_grad=True)
    loop.start(net, torch.optim.SGD([prompt], 0.5)).train(loss=lambda: net(loop.x + prompt).square().mean())
    return {"prompt": prompt.detach()}


@case(nets=[Net])
def test_an_optimizer_whose_order_differs_between_ranks(loop, net):
    return loop.start(net, Lamb(list(net.parameters())[:: -1 if dist.get_rank() else 1])).train()


@case(refused=MODES, match="lr in the optimizer's group 0 is 0.5 on rank 0", nets=[Net])
def test_rates_that_drift_apart(loop, net):
    loop.start(net).train(1)
    loop.optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
    loop.train(1)


@case(modes=MODES[:4], refused=MODES, match="the sum of a.weight", nets=[Net])
def test_weights_loaded_on_one_rank(loop, net):
    loop.start(net).train(1)
    if dist.get_rank() == 0:
        net.load_state_dict(Net().state_dict())
    loop.train(1)


@case(modes=MODES[:4], refused=MODES, match="the sum of b.weight", nets=[Net])
def test_weights_drawn_anew_with_each_ranks_own_seed(loop, net):
    loop.start(net).train(1)
    torch.manual_seed(dist.get_rank())
    net.b.weight.data.normal_(0, 0.1)
    loop.train(1)


@case(nets=[Net])
def test_an_optimizers_own_or_whole_state_dict_loads(loop, net):
    for make in (adam, lambda net: Lamb(net.parameters())):
        net = Net()
        whole = warm(make(copy.deepcopy(net))).state_dict()
        loop.start(net, make(net)).optimizer.load_state_dict(whole)
        loop.train(1)
        own = copy.deepcopy(loop.optimizer.state_dict())
        loop.train(1)
        loop.optimizer.load_state_dict(own)
        yield from ((f"{type(loop.optimizer).__name__} {name}", each) for name, each in loop.train(1).items())


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("make", [torch.optim.Adam, Lamb])
def test_one_ranks_optimizer_state_is_refused_elsewhere(ranks, make, mode):
    def check():
        engine = build(make_optimizer=make, stage=mode)
        summed(engine, 0, 0, 0)
        engine.step()
        state = from_first_rank(engine.optimizer.state_dict())
        for other in (engine, build(make_optimizer=make)):
            with pytest.raises(ConfigError, match="state of rank 0 of 2"):
                other.optimizer.load_state_dict(state)

    ranks(2).run(check)


def test_one_ranks_optimizer_state_is_refused_before_initialize(ranks):
    def check():
        config, net, fresh = {"zero_optimization": zero_config(1)}, Net(), Net()
        engine, sharded, *_ = hydraspeed.initialize(
            model=net, optimizer=Lamb(net.parameters()), config=config
        )
        (optimizer := Lamb(fresh.parameters())).load_state_dict(from_first_rank(sharded.state_dict()))
        with pytest.raises(ConfigError, match="one rank's share"):
            hydraspeed.initialize(model=fresh, optimizer=optimizer, config=config)
        engine.destroy()

    ranks(2).run(check)


def test_checkpoint_calls_that_differ_are_refused_on_all_ranks(ranks, tmp_path):
    def check():
        engine, rank = build(stage=1, gas=2), dist.get_rank()
        with pytest.raises(ConfigError, match="checkpoint's folder"):
            engine.save_checkpoint(tmp_path, f"rank{rank}")
        with pytest.raises(ConfigError, match="could not be loaded without running code"):
            engine.save_checkpoint(tmp_path, client_state={"work": [None, print][rank]})
        for name in "ab":
            engine.save_checkpoint(tmp_path / name, client_state={"name": name})
        with pytest.raises(ConfigError, match="same checkpoint"):
            engine.load_checkpoint(tmp_path / "ab"[rank])
        with pytest.raises(CheckpointError, match="There is no checkpoint"):
            engine.load_checkpoint(tmp_path / "ac"[rank])
        with pytest.raises(ConfigError, match="load_module_only"):
            engine.load_checkpoint(tmp_path / "a", load_module_only=bool(rank))

    ranks(2).run(check)


def test_each_rank_gets_its_own_client_state_back(ranks, tmp_path):
    def save():
        rank = dist.get_rank()
        build().save_checkpoint(
            tmp_path, client_state={"position": 10 + rank} | ({} if rank else {"epoch": 3})
        )
        return build().load_checkpoint(tmp_path)[1]

    def load_elsewhere():
        with pytest.warns(UserWarning, match="differs between the 2 ranks"):
            return build().load_checkpoint(tmp_path)[1]

    assert ranks(2).run(save) == [{"position": 10, "epoch": 3}, {"position": 11, "epoch": 3}]
    assert ranks(3).run(load_elsewhere) == [{"position": 10, "epoch": 3}] * 3
