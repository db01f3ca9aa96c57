"""A loop on Accelerate with a DeepSpeedPlugin trains what it does without one."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plug_ins")]
HABITS = {
    "no clipping": {},
    "a short last window": {"gas": 2, "clip": [0, 0.3, 2]},
    "its own count": {"own_count": 2, "clip": [0, 0.3, 2]},
    "some bare passes": {"gas": 2, "bare": True, "clip": [0, 0.3, 2]},
    "two losses": {"gas": 2, "losses": 2},
    "clipping of a part": {"clip": [2, 0.3, 2]},
    "another norm": {"clip": [0, 0.1, float("inf")]},
}


@pytest.mark.parametrize(
    ("habit", "stage"),
    [
        (habit, stage) if stage % 2 == number % 2 else pytest.param(habit, stage, marks=pytest.mark.full)
        for number, habit in enumerate(HABITS)
        for stage in range(4)
    ],
)
def test_the_weights_are_those_of_one_plain_process(script, habit, stage):
    plugin = {"zero_stage": stage, "offload_optimizer_device": "cpu" if stage > 1 else "none"}
    ours = script("loop", 2, config=plugin, **HABITS[habit]).ran_on(2, stage)
    assert ours.found["optimizer"] == "SGD"
    assert ("Gradients are not clipped" in ours.output) == ("clip" not in HABITS[habit])
    ours.agrees_with(script("loop", 0, **HABITS[habit]))


def test_the_plug_ins_limit_clips(script):
    ours = script("loop", 2, config={"zero_stage": 2, "gradient_clipping": 0.3}, cpu=True).ran_on(2, 2)
    plain = script("loop", 0, clip=[0, 0.3, 2])
    ours.agrees_with(plain, names=())


@pytest.mark.parametrize("stage", [2, 3])
def test_clipping_with_hybrid_sharding(script, stage):
    zero = {"stage": stage, "zero_hpz_partition_size": 2}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    options = HABITS["its own count"] | {"losses": 2}
    script("loop", 4, config={"hf_ds_config": config}, **options).ran_on(4, stage).agrees_with(
        script("loop", 0, **options)
    )


@pytest.mark.parametrize("stage", range(4))
def test_clipping_sees_through_the_loss_scale(script, stage):
    config = {"zero_optimization": {"stage": stage}, "fp16": {"enabled": True, "initial_scale_power": 8}}
    plugin = {"hf_ds_config": config | {"train_micro_batch_size_per_gpu": "auto"}}
    options = HABITS["its own count"]
    ours = script("loop", 2, config=plugin, precision="fp16", **options).ran_on(2, stage)
    assert ours.found["half"]
    ours.agrees_with(script("loop", 0, **options), atol=1e-3)


def test_zero_grad_before_each_pass_drops_none_of_a_window(script):
    ours = script("loop", 2, config={"zero_stage": 2}, gas=2, early_zero=True).ran_on(2, 2)
    ours.agrees_with(script("loop", 0, gas=2))


def test_a_saved_state_goes_on_at_another_stage(script):
    first = script("loop", 2, config={"zero_stage": 3}, gas=2).ran_on(2, 3)
    second = script("loop", 2, config={"zero_stage": 1}, gas=2, resume=first.folder / "state").ran_on(2, 1)
    second.agrees_with(script("loop", 0, gas=2))


@pytest.mark.parametrize(
    ("second", "expected"), [("together", "given 2 optimizers"), ("alone", "the two together")]
)
def test_an_optimizer_that_would_never_step_is_refused(script, second, expected):
    assert expected in script("loop", 2, config={"zero_stage": 2}, second=second).output


def test_a_script_that_never_steps_saves_nothing(script):
    ours = script("loop", 2, config={"zero_stage": 2}, steps=False)
    assert all(ours.statuses)
    assert "optimizer.step() never" in ours.output
