"""Sharding, offloading and mixed precision."""

import copy
import gc
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hydraspeed
from benchmarks.memory import held_bytes
from hydraspeed.config.support import REFUSALS, combinations
from hydraspeed.errors import ConfigError, TrainingError
from tests.commands import here
from tests.engine.oracle import STAGES, TwoHeads, assert_identical, assert_like_oracle, build, inputs, oracle
from tests.engine.test_backward import retained, summed
from tests.engine.test_wire import MOST_BYTES, sent

SHARDED = STAGES[1:]
every_stage = pytest.mark.parametrize("stage", STAGES)


def as_config(combination):
    zero = {"stage": combination["zero.stage"], "overlap_gather": combination["zero.overlap"]}
    if combination["zero.offload"]:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {"zero_optimization": zero, "communication_algorithm": combination["comm.algorithm"]}
    config |= {"bf16": {"enabled": combination["precision"] == "bf16"}}
    config |= {"fp16": {"enabled": combination["precision"] == "fp16", "initial_scale_power": 8}}
    return config | {
        "communication_data_type": combination["comm.dtype"],
        "half_weights": combination["half_weights"],
    }


def is_refused(combination):
    return any(refusal.applies(combination) for refusal in REFUSALS)


def each_combination(refused):
    chosen = [each for each in combinations() if is_refused(each) == refused]
    return pytest.mark.parametrize("combination", chosen, ids=lambda each: "-".join(map(str, each.values())))


@pytest.mark.covering(3)
@each_combination(refused=False)
def test_every_combination_gives_the_oracle(ranks, combination):
    config, script = as_config(combination), retained if combination["backward.retain_graph"] else summed
    types = {combination["precision"], combination["comm.dtype"]}
    tolerance = 2e-6 if types == {"fp32"} else 2e-4 if types <= {"fp32", "fp16"} else 2e-3
    state = assert_like_oracle(ranks(2), script, gas=2, steps=2, tolerance=tolerance, **config)
    assert {value.dtype for value in state.values()} == {torch.float32}


@pytest.mark.covering(2)
@each_combination(refused=True)
def test_the_other_combinations_are_refused_with_the_reason(combination):
    outcome = here(*(f"{key}={json.dumps(value)}" for key, value in combination.items()))
    assert outcome.status == 2
    assert any(refusal.reason in outcome.output for refusal in REFUSALS if refusal.applies(combination))


@pytest.mark.parametrize("stage", SHARDED)
@pytest.mark.parametrize("wire", MOST_BYTES)
def test_gradients_travel_in_the_wire_type_and_weights_do_not(ranks, wire, stage):
    # On two ranks, the reduce-scatter of fp32 gradients sends half of what stage 0 does.
    gradients = sent(ranks(2)) / 2
    saved = sent(ranks(2), stage=stage) - sent(ranks(2), stage=stage, communication_data_type=wire)
    assert (1 - MOST_BYTES[wire]) * gradients <= saved < gradients


@every_stage
def test_bf16_training_never_puts_fp16_on_the_wire(ranks, stage):
    def wire_type():
        return build(stage=stage, bf16={"enabled": True})._engine.exchange.shards.algorithm._codec.dtype

    assert ranks(2).run(wire_type) == [torch.bfloat16] * 2


def stack(device="cpu"):
    with torch.device(device):
        return nn.Sequential(
            nn.Linear(20, 128), *(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128)) for _ in range(8))
        )


@pytest.mark.parametrize(("stage", "bytes_each"), [(1, 8 + 8 / 4), (2, 4 + 12 / 4), (3, 16 / 4)])
def test_what_a_rank_holds_between_micro_batches(ranks, stage, bytes_each):
    def work():
        gc.collect()
        before, most = held_bytes(), 0
        engine = build(stack, torch.optim.Adam, stage, gas=3, reduce_bucket_mb=8)
        for micro in range(5):
            engine.backward(engine(inputs(micro, 0)).sum())
            engine.step()
            most = max(most, held_bytes() - before) if micro > 2 else 0
        return most / sum(parameter.numel() for parameter in stack("meta").parameters())

    for held in ranks(4).run(work):
        assert 0.9 * bytes_each < held < 1.15 * bytes_each


@pytest.mark.parametrize("stage", SHARDED)
def test_an_optimizer_keeps_its_groups_settings_and_state(ranks, stage):
    def grouped(parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2], "lr": 0.2}, {"params": parameters[1::2], "weight_decay": 0.3}]
        return torch.optim.Adagrad(groups, lr=0.05, initial_accumulator_value=0.1)

    assert_like_oracle(ranks(3), summed, make_optimizer=grouped, stage=stage)


@every_stage
@pytest.mark.parametrize("owner", ["module", "optimizer"])
def test_the_models_and_the_optimizers_zero_grad_drop_what_has_accumulated(ranks, owner, stage):
    def script(engine, *where):
        first, second = engine(inputs(*where))
        engine.backward(first, retain_graph=True)
        getattr(engine, owner, engine.module).zero_grad()
        engine.backward(second)

    assert_like_oracle(ranks(2), script, stage=stage)


@every_stage
def test_the_model_may_be_called_directly_and_evaluated_in_mid_step(ranks, stage):
    def script(engine, *where):
        engine.backward(sum(engine.module(inputs(*where))))
        with torch.no_grad():
            engine(inputs(*where))

    assert_like_oracle(ranks(2), script, stage=stage)


def test_a_model_built_on_the_meta_device_is_the_same_at_every_stage(ranks):
    def work(stage):
        engine = build(
            partial(stack, "meta"), partial(torch.optim.Adagrad, eps=1e-3), stage, seed=dist.get_rank()
        )
        before = engine.full_state_dict()
        engine.backward(engine(inputs(0, 0)).sin().mean())
        engine.step()
        return before, engine.full_state_dict()

    first, *others = [
        ranks(size).run(work, stage)[-1] for size, stage in [(1, 0), *((2, each) for each in STAGES)]
    ]
    assert not torch.equal(first[0]["1.0.weight"], first[0]["2.0.weight"])
    assert not torch.equal(first[0]["1.0.weight"], first[1]["1.0.weight"])
    for other in others:
        torch.testing.assert_close(other, first)


def test_what_cannot_be_right_is_refused_and_never_hangs(ranks):
    def work():
        rank = dist.get_rank()
        with pytest.raises(ConfigError, match="reset_parameters"):
            build(lambda: nn.ParameterList([torch.empty(3, device="meta")]), stage=3)

        engine = build(stack, stage=3)
        with pytest.raises(TrainingError, match="same blocks"):
            engine._engine.forward(lambda: engine.module[1 + rank](torch.ones(1, 128)))
        with pytest.raises(ConfigError, match="Build a new one"):
            hydraspeed.initialize(
                model=engine.module, optimizer=engine.optimizer, config={"train_batch_size": 2}
            )

    ranks(2).run(work)


@every_stage
def test_the_loss_scale_falls_on_all_ranks_grows_and_is_saved(ranks, stage, tmp_path):
    def work():
        scaling = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1, "loss_scale_window": 3}
        engine, scales = build(stage=stage, fp16=scaling), []
        for step in range(6):
            loss = sum(engine(inputs(step, dist.get_rank()).half()))
            engine.backward(loss * (1e6 if (step, dist.get_rank()) == (1, 1) else 1))
            engine.step()
            scales.append(engine._engine.loss_scale.value)
            if step == 2:
                engine.save_checkpoint(tmp_path)
        resumed = build(stage=stage, fp16=scaling)
        resumed.load_checkpoint(tmp_path)
        return engine.full_state_dict(), scales, resumed._engine.loss_scale.value

    states, scales, resumed = zip(*ranks(2).run(work), strict=True)
    assert scales == ([1024, 512, 512, 512, 1024, 1024],) * 2
    assert resumed == (512, 512)
    assert_identical(states)
    torch.testing.assert_close(states[0], dict(oracle(summed, 2, steps=6, skip=[1])), rtol=0, atol=1e-3)


@every_stage
def test_master_weights_keep_updates_too_small_for_the_compute_type(ranks, stage):
    def work():
        engine = build(lambda: TwoHeads().bfloat16(), partial(torch.optim.SGD, lr=1e-4), stage)
        before = copy.deepcopy(engine.full_state_dict())
        losses = engine(inputs(0, 0).bfloat16())
        engine.backward(sum(losses))
        engine.step()
        return losses[0].dtype, (engine.full_state_dict()["first.weight"] - before["first.weight"]).abs()

    computed_in, change = ranks(2).run(work)[0]
    assert computed_in == torch.bfloat16
    assert 0 < change.median() < 1e-5


@pytest.mark.parametrize("stage", STAGES[:3])
def test_a_weight_that_is_given_new_memory_goes_on_training(ranks, stage):
    def script(engine, *where):
        weight = engine.module.first.weight
        weight.data = weight.data.clamp(-0.1, 0.1)
        summed(engine, *where)

    assert_like_oracle(ranks(2), script, stage=stage)


def test_a_renormalising_embedding_is_refused(ranks):
    def work():
        with pytest.raises(ConfigError, match="max_norm"):
            build(lambda: nn.Embedding(4, 4, max_norm=1))

    ranks(2).run(work)


def test_stage_3_keeps_no_half_copy_of_a_weight_for_the_backward_pass(ranks):
    def work():
        engine = build(stack, stage=3, bf16={"enabled": True})
        gc.collect()
        before = held_bytes()
        output = engine(inputs(0, 0))
        return held_bytes() - before, output.requires_grad

    # The last block stays gathered, in fp32. Half copies of all eight would be four times that again.
    assert ranks(2).run(work)[0] < (2 * 4 * 128 * 128, True)
