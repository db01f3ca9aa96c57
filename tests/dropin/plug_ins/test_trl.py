"""TRL's trainers on our engine."""

import pytest

from tests.covering import in_full
from tests.dropin.plug_ins.running import config

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plug_ins")]


@pytest.fixture
def train(script, models):
    def run(kind, ranks, stage=None, lora=False, **arguments):
        arguments |= {"gradient_accumulation_steps": 4 // (ranks or 1), "per_device_eval_batch_size": 2}
        arguments |= {} if ranks else {"use_cpu": True}
        options = {
            "config": config(stage) if ranks else None,
            "model": models / "bytes",
            "arguments": arguments,
        }
        done = script("post_training", ranks, kind=kind, lora=lora, **options)
        return done.ran_on(ranks, stage) if ranks else done

    return run


@pytest.mark.parametrize(
    ("stage", "lora"), [*in_full((0, True), (1, False)), (2, False), (3, False), (3, True)]
)
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_weights_are_those_of_one_plain_process(train, kind, stage, lora):
    train(kind, 2, stage, lora).agrees_with(train(kind, 0, lora=lora))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "arguments",
    [{"precompute_ref_log_probs": True}, {"sync_ref_model": True, "ref_model_sync_steps": 1}],
    ids=["the policy scores first", "the reference follows"],
)
def test_dpo_with_two_engines_on_one_models_weights(train, stage, arguments):
    train("DPO", 2, stage, **arguments).agrees_with(train("DPO", 0, **arguments))


def test_grpo_on_one_rank_is_the_plain_process(train):
    train("GRPO", 1, 2).agrees_with(train("GRPO", 0))


@pytest.mark.parametrize(("lora", "gathers"), [(False, True), (True, True), (False, False)])
def test_grpo_is_the_same_at_stage_3(train, lora, gathers):
    """TRL seeds its sampling by rank, so one process draws other answers."""
    train("GRPO", 2, 3, lora, ds3_gather_for_generation=gathers).agrees_with(train("GRPO", 2, 0, lora))


@pytest.mark.parametrize("stage", [*in_full(2), 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SFT", {"lora": True}), ("DPO", {"precompute_ref_log_probs": True}), ("DPO", {}), ("GRPO", {})],
)
def test_bf16_runs_on_half_weights(train, kind, options, stage):
    ours = train(kind, 2, stage, bf16=True, **options)
    assert ours.found["half"]
    assert ours.found["loss"] == pytest.approx(
        train(kind, 2, 0, bf16=True, **options).found["loss"], abs=0.03
    )
