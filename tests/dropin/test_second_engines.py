"""Engines that only score: they take little memory, hand their model on, and let each rank generate by itself."""

import copy

import pytest
import torch
from torch import nn

import hydraspeed
from hydraspeed.dropin.zero.marks import whole_model
from hydraspeed.engine.implicit import whole_access
from hydraspeed.errors import TrainingError

HALF = {"bf16": {"enabled": True}, "half_weights": True}


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(3)))
    model[0][0].bias.requires_grad_(False)
    return model


def at_stage(stage, **more):
    return {"zero_optimization": {"stage": stage}, "gradient_clipping": 0} | more


def train(model, step):
    inputs = torch.linspace(-1, 1, 512).view(2, 256)
    for _ in range(2):
        step(model(inputs.to(getattr(model, "device", "cpu"))).square().mean())


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_goes_on_from_stage_3_to_another_engine(ranks, gpus, simulated, stage):
    def check():
        model = layers()
        plain = copy.deepcopy(model)
        scorer = hydraspeed.initialize(model=model, config=at_stage(3))[0]
        scorer(ones := torch.ones(256, device=scorer.device))
        optimizer = torch.optim.Adagrad(model.parameters(), 0.01, eps=1e-3)
        engine = hydraspeed.initialize(model=model, optimizer=optimizer, config=at_stage(stage))[0]
        train(engine, lambda loss: (engine.backward(loss), engine.step()))
        theirs = torch.optim.Adagrad(plain.parameters(), 0.01, eps=1e-3)
        train(plain, lambda loss: (loss.backward(), theirs.step(), theirs.zero_grad()))
        torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), check_device=False)
        torch.testing.assert_close(scorer(ones).cpu(), plain(torch.ones(256)))

    (gpus if simulated else ranks)(2).run(check)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_half_weights_without_an_optimizer_have_no_masters(ranks, stage):
    def check():
        engine = hydraspeed.initialize(model=(model := layers()), config=at_stage(stage, **HALF))[0]
        for entry in engine._engine.table:
            held = [each.weight for each in entry.shards or ()] + [each.tensor for each in entry.masters]
            assert {each.dtype for each in held} == {torch.bfloat16}
        assert [each.requires_grad for each in model.parameters()] == [True, False, *[True] * 4]
        # As a reward model does, it passes a gradient on.
        engine(inputs := torch.ones(256, requires_grad=True)).sum().backward()
        expected = torch.autograd.grad(layers()(inputs).sum(), inputs)[0]
        torch.testing.assert_close(inputs.grad, expected, atol=0.02, rtol=0)

    ranks(2).run(check)


@pytest.mark.parametrize("simulated", [False, True])
def test_on_the_whole_model_ranks_make_as_many_passes_as_they_like(ranks, gpus, simulated):
    def check():
        model = layers()
        plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
        engine = hydraspeed.initialize(model=model, optimizer=optimizer, config=at_stage(3))[0]
        theirs = torch.optim.SGD(plain.parameters(), 0.1)
        for _ in range(2):
            train(engine, lambda loss: (engine.backward(loss), engine.step()))
            train(plain, lambda loss: (loss.backward(), theirs.step(), theirs.zero_grad()))
            with whole_model(engine):
                for _ in range(3 * engine.global_rank):
                    found = model(torch.ones(256, device=engine.device))
                    torch.testing.assert_close(found.cpu(), plain(torch.ones(256)))
            assert not any(unit.is_gathered for unit in engine._engine.assignment.fsdp.units)

    (gpus if simulated else ranks)(2).run(check)


def test_full_tensor_on_one_rank_is_refused_where_it_would_hang(ranks):
    """peft calls it when it saves."""

    def check():
        engine = hydraspeed.initialize(model=(model := layers()), config=at_stage(3))[0]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingError, match="did not come"):
            patch.setattr(whole_access, "PATIENCE_S", 0.2)
            if engine.global_rank == 0:
                model.state_dict()["0.0.weight"].full_tensor()
            engine(torch.ones(256))

    ranks(2).run(check)
