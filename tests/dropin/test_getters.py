"""The getters that only read a setting. The expected values are those of DeepSpeed 0.20.3."""

import pytest
import torch

import hydraspeed
from hydraspeed.dropin.config import keys
from hydraspeed.dropin.config.answers import SETTINGS, answer

ZERO = {"stage": 3, "stage3_max_live_parameters": 1e7, "reduce_bucket_size": "auto"}
ZERO |= {"offload_param": {"device": "cpu", "pin_memory": False}}
CONFIG = {
    "zero_optimization": ZERO,
    "fp16": {"initial_scale_power": 4},
    "checkpoint": {"tag_validation": "Fail"},
}


@pytest.mark.parametrize(
    ("name", "unset", "given"),
    [
        ("zero_max_live_parameters", 10**9, 10**7),
        ("zero_reduce_bucket_size", 5 * 10**8, 5 * 10**8),
        ("zero_overlap_comm", False, True),
        ("zero_use_cpu_optimizer", False, False),
        ("initial_dynamic_scale", 65536, 16),
        ("checkpoint_tag_validation_fail", False, True),
    ],
)
def test_a_getter_gives_the_configs_value_or_deepspeeds_default(name, unset, given):
    assert [repr(answer(name, values)) for values in ({}, CONFIG)] == [repr(unset), repr(given)]


def test_every_key_that_a_getter_reads_is_in_the_table_of_keys():
    for setting in (each for each in SETTINGS.values() if not callable(each)):
        table = keys.KEYS
        for key in setting[0].split("."):
            table = table[key] if isinstance(table, dict) else table


def test_the_engine_answers_all(ranks):
    def check():
        model = torch.nn.Linear(2, 2)
        engine = hydraspeed.initialize(model=model, config=CONFIG | {"train_batch_size": 4})[0]
        answers = {name: getattr(engine, name)() for name in SETTINGS}
        offload = answers["zero_offload_param"]
        assert (offload.device, offload.pin_memory, offload.buffer_count) == ("cpu", False, 5)
        assert answers["zero_offload_optimizer"] is None
        assert (engine.get_batch_info(), engine.communication_data_type) == ((4, 2, 1), torch.float32)

    ranks(2).run(check)
