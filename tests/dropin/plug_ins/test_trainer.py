"""A Trainer script on our engine trains what it does alone."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.covering import in_full
from tests.dropin.plug_ins.running import config

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plug_ins")]
AUTO_ADAMW = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}


@pytest.fixture
def train(script, models):
    def run(ranks, config=None, model="tied", arguments=(), **options):
        sizes = dict.fromkeys(
            ("gradient_accumulation_steps", "per_device_eval_batch_size"), 4 // (ranks or 1)
        )
        arguments = sizes | dict(arguments)
        arguments |= {} if ranks else {"use_cpu": True}
        return script("trainer", ranks, config=config, model=models / model, arguments=arguments, **options)

    return run


VARIANTS = {
    "plain": {},
    "untied and resized": {"model": "untied", "resize": True},
    "tied and resized": {"resize": True},
    "from a config": {"fresh": True},
    "classifier": {"kind": "classifier"},
    "seq2seq": {"kind": "seq2seq", "model": "t5"},
    "checkpointed LoRA": {"lora": True, "arguments": {"gradient_checkpointing": True}},
    "resized LoRA": {"lora": True, "resize": True, "model": "untied"},
    "reentrant": {
        "arguments": {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": True},
        }
    },
}


@pytest.mark.parametrize(
    ("variant", "stage"),
    [
        (variant, stage) if stage in (number % 3, 3) else pytest.param(variant, stage, marks=pytest.mark.full)
        for number, variant in enumerate(VARIANTS)
        for stage in range(4)
    ],
)
def test_the_weights_and_scores_are_those_of_one_plain_process(train, variant, stage):
    ours = train(2, config(stage), **VARIANTS[variant]).ran_on(2, stage)
    # The Trainer multiplies this classifier's score by the rank count.
    ours.agrees_with(train(0, **VARIANTS[variant]), **{"names": ["norms"]} if variant == "classifier" else {})


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), (2, 2)])
def test_use_cpu_does_not_drop_the_engine(train, ranks, stage):
    train(ranks, config(stage), arguments={"use_cpu": True}).ran_on(ranks, stage).agrees_with(train(0))


@pytest.mark.parametrize(
    ("stage", "block", "options", "expected"),
    [
        (2, None, {"arguments": {"optim": "sgd"}}, "SGD"),
        (3, AUTO_ADAMW, {"arguments": {"optim": "rmsprop", "learning_rate": 1e-4}}, "RMSprop"),
        (1, AUTO_ADAMW, {"own": "SGD"}, "SGD"),
        (3, AUTO_ADAMW, {}, "AdamW"),
    ],
)
def test_the_scripts_optimizer_stays_with_offloading(train, stage, block, options, expected):
    ours = train(2, config(stage, offload=True, **{"optimizer": block} if block else {}), **options)
    assert ours.ran_on(2, stage).found["optimizer"] == expected
    ours.agrees_with(train(0, **options), atol=1e-4)


def test_a_config_without_clipping_clips_as_the_script_says(train):
    ours = train(2, {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": "auto"})
    ours.ran_on(2, 2).agrees_with(train(0))


def test_a_configs_own_optimizer_and_schedule_count(train):
    rates = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"}
    blocks = {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}}
    blocks["scheduler"] = {"type": "WarmupLR", "params": rates}
    ours, first = train(2, config(3, **blocks)).ran_on(2, 3), train(1, config(0, **blocks))
    assert ours.found["optimizer"] == "SGD"
    ours.agrees_with(first)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stage", [0, *in_full(1), 2, 3])
def test_bf16_gives_half_weights_and_about_the_same_model(train, stage, lora):
    options = {"lora": lora, "arguments": {"bf16": True, "adam_epsilon": 1e-1, "learning_rate": 0.1}}
    ours, plain = train(2, config(stage), **options).ran_on(2, stage), train(0, **options)
    assert ours.found["half"]
    assert {each.dtype for each in ours.weights.values()} == {torch.bfloat16}
    start = train(0, lora=lora, arguments={"learning_rate": 0.0}).weights
    moved, wanted = (
        torch.cat([(run[k] - start[k]).flatten() for k in start]) for run in (ours.weights, plain.weights)
    )
    assert torch.cosine_similarity(moved, wanted, 0) > 0.9
    assert ours.found["norms"] == pytest.approx(plain.found["norms"], rel=0.03)


def test_bf16_rounds_no_targets(train):
    ours = train(2, config(2), kind="regression", arguments={"bf16": True}).ran_on(2, 2)
    assert ours.found["targets"] == [300.25 + number for number in range(8)]


@pytest.mark.parametrize(
    ("before", "after", "lora"),
    [((2, 3), (1, 0), False), ((1, 1), (2, 3), True), *in_full(((2, 2), (4, 2), False))],
)
def test_a_run_resumes_at_another_stage_and_rank_count(train, before, after, lora):
    saving = {"save_strategy": "steps", "save_steps": 2}
    first = train(before[0], config(before[1]), lora=lora, arguments=saving).ran_on(*before)
    second = train(after[0], config(after[1]), lora=lora, resume=first.folder / "out" / "checkpoint-2")
    second.ran_on(*after).agrees_with(train(0, lora=lora))


@pytest.mark.parametrize(("stage", "lora"), [(2, False), (3, False), (3, True)])
def test_the_best_model_is_loaded_at_the_end(train, stage, lora):
    arguments = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    arguments |= {"load_best_model_at_end": True, "save_total_limit": 2, "greater_is_better": lora}
    arguments |= {"learning_rate": 0.03 if lora else 0.3, "adam_epsilon": 1e-2}
    ours = train(2, config(stage), lora=lora, arguments=arguments).ran_on(2, stage)
    assert ours.found["best"] < 4
    ours.agrees_with(train(0, lora=lora, arguments=arguments), atol=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_every_rank_may_call_save_pretrained(train, lora):
    ours = train(2, config(3), lora=lora, every_rank_saves=True).ran_on(2, 3)
    for name in ("again", "direct"):
        [file] = ours.folder.glob(f"{name}/*.safetensors")
        torch.testing.assert_close(load_file(file), ours.weights, rtol=0, atol=0)


def test_training_after_an_evaluation_is_refused_with_the_way_out(train):
    assert "eval_on_start=True" in train(2, config(3), scores_first=True).output


def test_a_checkpoint_has_zero_to_fp32(train, tmp_path):
    ours = train(2, config(3), arguments={"save_strategy": "steps", "save_steps": 4}).ran_on(2, 3)
    command = [sys.executable, "zero_to_fp32.py", ".", tmp_path, "--safe_serialization"]
    subprocess.run(command, cwd=ours.folder / "out" / "checkpoint-4", check=True)
    converted = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close({name: converted[name] for name in ours.weights}, ours.weights, rtol=0, atol=0)


def test_it_shows_whether_the_engine_is_at_work(train):
    assert "hydraspeed: ZeRO stage 1 on 1 rank" in train(1, config(1)).output
    assert "runs without ZeRO" in train(1, arguments={"use_cpu": True}).output
    ignored = train(1, arguments={"use_cpu": True}, flags=["--deepspeed=ds.json"])
    assert (ignored.statuses, "has not passed --deepspeed on" in ignored.output) == ([1], True)
