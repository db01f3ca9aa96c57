"""Edits that a half weight cannot show, against the same edits of plain fp32 weights."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hydraspeed
from hydraspeed.errors import TrainingError
from tests.commands import TOY, assert_same_run, on, weights
from tests.engine.cases import Deep
from tests.engine.oracle import assert_identical
from tests.engine.test_half_weights import loss_of, start
from tests.toy import Toy

STEPS = 4
standing = partial(torch.optim.SGD, lr=0.0)


def each(edit):
    return lambda parameters: [edit(parameter) for parameter in parameters]


EDITS = {
    "data.mul_": each(lambda p: p.data.mul_(0.999)),
    "mul_": each(lambda p: p.mul_(0.999)),
    "foreach": lambda parameters: torch._foreach_mul_(parameters, [0.999] * len(parameters)),
    "new data": each(lambda p: setattr(p, "data", p.data * 0.999)),
    "data -=": each(lambda p: setattr(p, "data", p.data.__isub__(1e-3 * p.data))),
    "copy_": each(lambda p: p.copy_(0.999 * p + 1e-3 * torch.ones(p.shape))),
    "through fp32": each(lambda p: p.data.copy_((p.data.float() * 0.999).to(p.dtype))),
    "lerp_": each(lambda p: p.detach().lerp_(torch.ones_like(p), 1e-3)),
    "view": each(lambda p: p.data.view(-1)[3::2].add_(1e-4)),
    "out": each(lambda p: torch.div(p, 1.001, out=p)),
    "there and back": each(lambda p: p.add_(0.25).sub_(0.25)),
}


def edited(model, edit, step=lambda number: None):
    for number in range(STEPS):
        step(number)
        with torch.no_grad():
            edit(list(model.parameters()))


def plain(edit):
    torch.manual_seed(0)
    edited(model := Deep(), edit)
    return model.state_dict()


def step_of(engine, number):
    engine.backward(loss_of(engine, number, dist.get_rank()))
    engine.step()


@pytest.mark.parametrize(
    ("size", "stage", "overlap"),
    [
        (2, 0, True),
        (2, 2, True),
        *(
            pytest.param(*way, marks=pytest.mark.full)
            for way in [(1, 0, False), (3, 1, False), (2, 3, False)]
        ),
    ],
)
def test_they_reach_the_masters(ranks, size, stage, overlap):
    def work(name):
        zero = {"zero_optimization": {"stage": stage, "overlap_gather": overlap}}
        engine = start(stage, make_optimizer=standing, communication_data_type="bf16", **zero)
        edited(engine.module, EDITS[name], partial(step_of, engine))
        return engine.full_state_dict()

    for name, edit in EDITS.items():
        assert_identical(states := ranks(size).run(work, name))
        torch.testing.assert_close(
            states[0], dict(plain(edit)), rtol=1e-6, atol=1e-7, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_also_from_inside_a_pass(ranks, stage):
    def decay(module, _):
        module.weight.data.mul_(0.999)

    def work():
        engine = start(stage, make_optimizer=standing)
        before = engine.full_state_dict()
        for module in (engine.module.a, engine.module.b):
            module.register_forward_pre_hook(decay)
        with pytest.raises(TrainingError, match="edits are lost") if stage == 3 else nullcontext():
            for number in range(20):
                step_of(engine, number)
            for name, after in engine.full_state_dict().items():
                factor = 0.999**20 if name in ("blocks.1.linear.weight", "b.weight") else 1
                torch.testing.assert_close(after, before[name] * factor, rtol=1e-5, atol=0)

    ranks(2).run(work)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_frozen_weight_may_be_replaced_but_is_no_momentum_teacher(ranks, stage):
    def with_teacher():
        model = Deep()
        model.teacher = nn.Linear(20, 20).requires_grad_(False)
        return model

    @torch.no_grad()
    def work():
        model = (engine := start(stage, with_teacher)).module
        teacher, student = model.teacher.weight, model.b.weight
        for _ in range(10):
            teacher.copy_(student)
            teacher.clamp_(-0.1, 0.1)
        with pytest.raises(TrainingError, match=r"teacher\.weight is edited again and again"):
            for _ in range(10):
                teacher.data.mul_(0.999).add_(student.data, alpha=0.001)
        engine.destroy()

    ranks(2).run(work)


def test_one_rank_may_make_only_edits_that_show(ranks):
    def work():
        weight = (engine := start(1)).module.b.weight
        before = engine.full_state_dict()["b.weight"]
        with hydraspeed.zero.GatheredParameters(weight, modifier_rank=0):
            if dist.get_rank() == 0:
                weight.data.mul_(2)
            with pytest.raises(TrainingError, match="edits are lost"):
                for _ in range(10):
                    weight.data.mul_(0.999)
        torch.testing.assert_close(engine.full_state_dict()["b.weight"], 2 * before.bfloat16().float())

    ranks(2).run(work)


def test_watched_weights_can_be_copied_saved_and_compiled(ranks):
    def work():
        model = (engine := start(0)).module
        twin = copy.deepcopy(model)
        fresh = nn.Parameter(model.b.weight.data * 2)
        assert fresh.requires_grad and type(fresh) is type(twin.b.weight) is nn.Parameter
        torch.save(model.state_dict(), file := io.BytesIO())
        file.seek(0)
        assert type(torch.load(file, weights_only=True)["b.bias"]) is torch.Tensor
        x = torch.ones(20, dtype=torch.bfloat16)
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), twin(x))
        engine.destroy()
        assert type(model.b.weight) is nn.Parameter

    ranks(1).run(work)


class Decaying(Toy):
    def after_step(self, model, run):
        for parameter in model.parameters():
            parameter.mul_(0.999)


@pytest.mark.slow
def test_a_task_may_make_them_and_resumes_bit_for_bit(ranks, tmp_path):
    words = [
        *TOY,
        f"task._target_={__name__}.Decaying",
        "precision=bf16",
        "zero.stage=1",
        "schedule=constant",
    ]
    words += ["optim.lr=1e-9", "trainer.log_every=1", "trainer.eval_every=3"]
    for name, steps in (("half", 6), ("resumed", 3), ("resumed", 6), ("full", 6)):
        more = f"half_weights={name != 'full'}", f"trainer.steps={steps}", f"output_dir={tmp_path / name}"
        on(ranks(2), *words, *more).ok()
    assert_same_run(tmp_path / "half", tmp_path / "resumed")
    torch.testing.assert_close(weights(tmp_path / "half"), weights(tmp_path / "full"), rtol=1e-5, atol=1e-7)
