"""half_weights, against plain PyTorch with a half copy of an fp32 model."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from benchmarks.memory import held_bytes
from hydraspeed.errors import ConfigError, TrainingError
from tests.commands import TOY, here, metrics, on, weights
from tests.engine.cases import Deep
from tests.engine.optimizers import Lamb
from tests.engine.oracle import STAGES, assert_identical, build, bytes_per_step, inputs, sgd
from tests.engine.test_peft import llama, log_probabilities

HALF = {"bf16": {"enabled": True}, "half_weights": True, "communication_data_type": "fp32"}
adam = partial(torch.optim.AdamW, lr=1e-3, eps=1e-3)


def loss_of(model, step, rank, micro=0):
    return model(inputs(step, rank, micro)).float().square().mean()


def oracle(
    ranks, model_class=Deep, make_optimizer=sgd, gas=1, steps=3, dtype=torch.bfloat16, loss_of=loss_of
):
    torch.manual_seed(0)
    master = model_class()
    optimizer = make_optimizer(master.parameters())
    for step in range(steps):
        for rank in range(ranks):
            for micro in range(gas):
                half = copy.deepcopy(master)
                for parameter in half.parameters():
                    parameter.grad, parameter.data = None, parameter.data.to(dtype)
                with torch.autocast("cpu", dtype):
                    loss = loss_of(half, step, rank, micro)
                (loss / gas).backward()
                for full, rounded in zip(master.parameters(), half.parameters(), strict=True):
                    if rounded.grad is not None:
                        full.grad = rounded.grad.float() / ranks + (0 if full.grad is None else full.grad)
        optimizer.step()
        optimizer.zero_grad()
    return {name: each.detach() for name, each in master.named_parameters() if each.requires_grad}


def train(engine, steps=3, loss_of=loss_of):
    for step in range(engine.global_steps, steps):
        for micro in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(engine, step, dist.get_rank(), micro))
            engine.step()
    return engine.full_state_dict()


def start(stage, model_class=Deep, **options):
    return build(model_class, stage=stage, **HALF | options)


def assert_like(states, expected, tolerance=2e-5):
    assert_identical(states)
    torch.testing.assert_close({name: states[0][name] for name in expected}, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("make_optimizer", [adam, Lamb], ids=["adam", "lamb"])
@pytest.mark.parametrize(
    ("size", "stage"), [(1, 0), *((2, stage) for stage in [*STAGES, "2+offload"]), (3, 3)]
)
def test_masters_and_sums_are_fp32(ranks, size, stage, make_optimizer):
    states = ranks(size).run(lambda: train(start(stage, make_optimizer=make_optimizer, gas=2), steps=2))
    assert_like(states, oracle(size, make_optimizer=make_optimizer, gas=2, steps=2))


@pytest.mark.parametrize("stage", STAGES)
def test_passes_see_half_weights_and_updates_too_small_for_them_add_up(ranks, stage):
    def work():
        engine, seen = start(stage, make_optimizer=partial(torch.optim.SGD, lr=1e-4), gas=40), set()
        engine.module.a.register_forward_pre_hook(lambda module, _: seen.add(module.weight.dtype))
        before = engine.full_state_dict()
        return seen, {name: after - before[name] for name, after in train(engine, steps=1).items()}, before

    seen, updates, before = ranks(2).run(work)[0]
    assert seen == {torch.bfloat16}
    expected = oracle(2, make_optimizer=partial(torch.optim.SGD, lr=1e-4), gas=40, steps=1)
    torch.testing.assert_close(
        updates, {name: expected[name] - before[name] for name in before}, rtol=0, atol=2e-7
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_bf16_wire_loses_nothing_of_bf16_gradients(ranks, stage):
    states = ranks(3).run(lambda: train(start(stage, communication_data_type="bf16")))
    assert_like(states, oracle(3))


@pytest.mark.parametrize("stage", [1, 2])
def test_bare_passes_are_summed_in_fp32_too(ranks, stage):
    def work():
        engine = start(stage, gas=20)
        for micro in range(20):
            loss_of(engine, 0, dist.get_rank(), micro).backward()
            engine.step()
        return engine.full_state_dict()

    assert_like(ranks(2).run(work), oracle(2, gas=20, steps=1), 5e-5)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_fp16_with_its_loss_scale(ranks, stage):
    options = {"bf16": {"enabled": False}, "fp16": {"enabled": True, "loss_scale": 64}}
    assert_like(ranks(2).run(lambda: train(start(stage, **options))), oracle(2, dtype=torch.float16), 3e-4)


def with_norms():
    layers = [nn.LayerNorm(20), nn.Linear(20, 20), nn.BatchNorm1d(20), nn.GroupNorm(2, 20), nn.Linear(20, 3)]
    model = nn.Sequential(*layers)
    model.register_buffer("narrow", torch.ones(2, dtype=torch.float16))
    return model


@pytest.mark.parametrize("stage", STAGES)
def test_buffers_keep_their_type_and_norms_take_any_input(ranks, stage):
    half, full = (
        ranks(2).run(lambda flag=flag: train(start(stage, with_norms, half_weights=flag), 1))[0]
        for flag in (True, False)
    )
    assert (half["narrow"].dtype, half["2.running_var"].dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(half, full, rtol=0, atol=0.01, check_dtype=False)


@pytest.mark.parametrize("stage", STAGES)
def test_what_a_script_loads_or_edits_reaches_the_masters(ranks, stage):
    def work():
        engine = start(stage, make_optimizer=partial(torch.optim.SGD, lr=0.0))
        train(engine, 1)
        torch.manual_seed(5)
        expected = Deep().state_dict()
        engine.module.load_state_dict(expected)
        engine.module.a.weight.data[3:7] = expected["blocks.1.linear.weight"][3:7] = 0.25
        with torch.no_grad():
            engine.module.b.bias.copy_(expected["b.bias"].zero_())

        def clamp(block, _):
            block.gain.data.clamp_(max=1.0)

        engine.module.blocks[0].linear.register_forward_pre_hook(lambda *_: clamp(engine.module.blocks[0], _))
        gain = expected["blocks.0.gain"]
        gain[gain.bfloat16() > 1] = 1
        torch.testing.assert_close(train(engine, 3), dict(expected), rtol=0, atol=0)

    ranks(2).run(work)


@pytest.mark.parametrize("stage", STAGES)
def test_a_script_can_clip_by_hand(ranks, stage):
    def work(by_hand):
        engine = start(stage, gradient_clipping=0 if by_hand else 0.01)
        for step in range(2):
            engine.backward(loss_of(engine, step, dist.get_rank()))
            if by_hand:
                nn.utils.clip_grad_norm_(engine.module.parameters(), 0.01)
            engine.step()
        return engine.full_state_dict()

    assert_like(ranks(2).run(work, True), ranks(2).run(work, False)[0], 1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_a_weight_that_is_unfrozen_later_gets_a_master_or_is_refused(ranks, stage):
    def partly_frozen():
        model = Deep()
        model.a.requires_grad_(False)
        model.a.bfloat16().float()
        return model

    def work():
        engine = start(stage, partly_frozen)
        assert engine.full_state_dict()["blocks.1.linear.weight"].dtype == torch.bfloat16
        engine.module.a.requires_grad_(True)
        if stage < 3:
            return train(engine)
        with pytest.raises(TrainingError, match=r"blocks.1.linear.* no fp32 master"):
            train(engine)
        return None

    states = ranks(2).run(work)
    if stage < 3:
        assert_like(states, oracle(2, lambda: partly_frozen().requires_grad_(True)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_lora_on_a_llama(ranks, stage):
    def loss(model, step, rank, micro):
        return -log_probabilities(model, inputs(step, rank, micro)).float().mean()

    options = {"make_optimizer": partial(torch.optim.SGD, lr=0.01)}
    states = ranks(2).run(lambda: train(start(stage, llama, **options), 1, loss))
    assert_like(states, oracle(2, llama, steps=1, loss_of=loss, **options))


@pytest.mark.covering(1)
@pytest.mark.parametrize(
    "make_optimizer", [adam, pytest.param(Lamb, marks=pytest.mark.slow)], ids=["adam", "lamb"]
)
@pytest.mark.parametrize("stage", STAGES)
def test_checkpoints_hold_the_masters(ranks, tmp_path, stage, make_optimizer):
    def unbroken():
        engine = start(stage, make_optimizer=make_optimizer)
        saved = train(engine, 2)
        engine.save_checkpoint(tmp_path)
        return saved, train(engine, 4)

    def resumed(stage, steps, **options):
        engine = start(stage, make_optimizer=make_optimizer, seed=9, **options)
        engine.load_checkpoint(tmp_path)
        return train(engine, steps)

    saved, expected = ranks(2).run(unbroken)[0]
    assert_like(ranks(2).run(resumed, stage, 4), expected, 0)
    assert_like(ranks(3).run(resumed, (stage + 1) % 4, 2, half_weights=stage % 2 == 0), saved, 0)
    here("export", tmp_path, tmp_path / "out").ok()
    assert_like([load_file(tmp_path / "out" / "model.safetensors")], saved, 0)


def wide(frozen=False):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)))
    model.requires_grad_(not frozen)
    model[0][0].bias.requires_grad_(True)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "held", "sent"), [(1, 12, 4), (2, 10, 4), (3, 8, 6)])
def test_bytes_held_and_sent(ranks, stage, held, sent):
    def script(engine, step, rank, micro):
        engine.backward(engine(inputs(step, rank, width=256)).float().square().mean())

    def held_by(frozen):
        before = held_bytes()
        engine = start(stage, partial(wide, frozen), make_optimizer=adam)
        for step in range(2):
            engine.step() if step else None
            script(engine, step, 0, 0)
        return held_bytes() - before

    count = sum(each.numel() for each in wide().parameters())
    assert ranks(2).run(held_by, False)[0] / count == pytest.approx(held, abs=0.3)
    assert ranks(2).run(held_by, True)[0] / count == pytest.approx(1 if stage == 3 else 2, abs=0.2)
    options = HALF | {"communication_data_type": "bf16"}
    wire = ranks(2).run(bytes_per_step, script, model_class=wide, stage=stage, **options)[0]
    assert 2 * wire / count == pytest.approx(sent, abs=0.2)


def test_it_needs_a_half_precision_from_the_config_or_the_model(ranks):
    def work():
        with pytest.raises(ConfigError, match="half_weights"):
            build(half_weights=True)
        engine = build(lambda: Deep().bfloat16(), half_weights=True)
        engine.destroy()
        loss_of(engine.module.float(), 0, 0).backward()
        return engine.module.b.weight.grad.dtype

    assert ranks(1).run(work) == [torch.float32]
    assert here(*TOY, "half_weights=true").status == 2


@pytest.mark.slow
def test_a_run_resumes_with_the_key_changed(ranks, tmp_path):
    words = [
        *TOY,
        "precision=bf16",
        "zero.stage=2",
        "schedule=constant",
        "backward=pcgrad",
        "trainer.log_every=1",
    ]
    assert (
        "half_weights=true"
        in on(ranks(2), *words, "trainer.steps=6", f"output_dir={tmp_path}/full").ok().output
    )
    for steps, flag in ((2, "true"), (4, "false"), (6, "true")):
        outcome = on(
            ranks(2), *words, f"trainer.steps={steps}", f"half_weights={flag}", f"output_dir={tmp_path}/run"
        )
    assert "half_weights=true" not in outcome.ok().output
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "full"), rtol=0, atol=2e-3)
    assert len(metrics(tmp_path / "run")) == 6
