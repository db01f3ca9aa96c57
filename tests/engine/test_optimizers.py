"""Any optimizer gives plain PyTorch's result with its state sharded, or is refused."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

from hydraspeed.errors import ConfigError
from tests.engine.cases import case
from tests.engine.optimizers import POOLED, SEPARABLE, Lamb, OddState
from tests.engine.oracle import MODES, SHARDED_MODES, TwoHeads, assert_like_oracle, build, sgd, through_engine
from tests.engine.test_backward import TiedAndFrozen, head_on_no_rank, retained, summed


@pytest.mark.covering(1)
@pytest.mark.parametrize("mode", MODES[:-2])
@pytest.mark.parametrize("name", SEPARABLE)
def test_whole_matrices_give_the_oracle(ranks, name, mode):
    make, tolerance = SEPARABLE[name]
    options = {"make_optimizer": make, "tolerance": tolerance, "gas": 2}
    # The oracle's norm is over the model, as ours is, also where the optimizer holds only a part of it.
    assert_like_oracle(ranks(3), retained, stage=mode, gradient_clipping=0.1, **options)


@pytest.mark.parametrize("mode", SHARDED_MODES)
def test_whole_matrices_that_are_unused_tied_frozen_or_strided(ranks, mode):
    options = {"make_optimizer": Lamb, "stage": mode, "tolerance": 1e-5}
    assert_like_oracle(ranks(2), head_on_no_rank, **options)
    assert_like_oracle(ranks(2), summed, model_class=TiedAndFrozen, **options)
    assert_like_oracle(ranks(1), summed, **options)


@pytest.mark.parametrize("mode", SHARDED_MODES)
def test_a_matrix_has_one_owner(ranks, mode):
    def state_shapes():
        engine = build(make_optimizer=Lamb, stage=mode)
        summed(engine, 0, dist.get_rank(), 0)
        engine.step()
        return [slots["mean"].shape for slots in engine.optimizer.state.values()]

    first, second = ranks(2).run(state_shapes)
    assert sorted(first + second) == sorted(each.shape for each in TwoHeads().parameters())
    assert 0.9 < sum(map(torch.Size.numel, first)) / sum(map(torch.Size.numel, second)) < 1.1


@pytest.mark.parametrize("name", POOLED)
def test_an_optimizer_that_pools_is_right_at_stage_0_and_refused_above(ranks, name):
    def refused():
        for mode in SHARDED_MODES:
            with pytest.raises(ConfigError, match=r"cannot shard .* of (trunk|first)\..*Use stage 0"):
                build(make_optimizer=POOLED[name], stage=mode)

    ranks(2).run(refused)
    if name != "collective":
        assert_like_oracle(ranks(2), summed, make_optimizer=POOLED[name], tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.covering(1)
@case(modes=MODES)
def test_optimizers_go_on_from_a_checkpoint(loop, net):
    def adam(parameters):
        return torch.optim.AdamW(parameters, 0.01, eps=1e-3, fused=True)

    for make in (adam, partial(torch.optim.Adafactor, lr=0.05), OddState):
        model = copy.deepcopy(net)
        loop.start(model, make(model.parameters()), gas=2).train(2)
        if not loop.is_plain:
            loop.engine.save_checkpoint(loop.folder)
            model = type(net)()
            loop.start(model, make(model.parameters()), gas=2).engine.load_checkpoint(loop.folder)
        yield from ((f"{type(loop.optimizer).__name__} {name}", each) for name, each in loop.train(2).items())


@case()
def test_a_script_resets_state_by_parameter(loop, net):
    state = loop.start(net, torch.optim.Adam(net.parameters(), 0.01, eps=1e-3)).optimizer.state
    loop.train(2)
    for parameter in loop.optimizer.param_groups[0]["params"]:
        state[parameter]["exp_avg"].zero_()
    state[net.a.weight]["step"].zero_()
    state[net.b.weight]["exp_avg_sq"] = torch.arange(400.0).view(20, 20) / 1e4
    state.pop(net.b.bias)
    return loop.train(2)


def on_a_gpu(script, **options):
    """On a CPU an offloaded master is the shard itself, and beside a GPU a copy."""

    def with_inputs_there(engine, *where):
        with engine.register_forward_pre_hook(lambda _, inputs: inputs[0].cuda()):
            script(engine, *where)

    return {name: each.cpu() for name, each in through_engine(with_inputs_there, **options).items()}


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["1+offload", "2+offload"])
@pytest.mark.parametrize("make", [sgd, Lamb])
def test_edited_weights_reach_offloaded_masters(gpus, make, mode, size):
    def script(engine, step, rank, micro):
        if step == 1:
            engine.module.first.weight.data.clamp_(-0.1, 0.1)
        summed(engine, step, rank, micro)

    assert_like_oracle(gpus(size), script, runner=on_a_gpu, make_optimizer=make, stage=mode, tolerance=1e-5)
