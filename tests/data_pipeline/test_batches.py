from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.config.schema import ScheduleSettings
from hydraspeed.data.batches import Prefetcher
from hydraspeed.data.order import Order
from hydraspeed.data.transfer import to_device
from hydraspeed.train.schedule import lr_factor


@given(st.integers(1, 60), st.integers(0, 2**40))
def test_each_epoch_is_a_permutation(length, seed):
    order = Order(length, seed)
    for epoch in (2, 0):
        samples = [order[epoch * length + offset] for offset in range(length)]
        assert sorted(samples) == [(epoch, number) for number in range(length)]


def test_the_order_is_the_one_that_stored_runs_were_trained_in():
    assert [Order(8, 0)[position].number for position in range(16)] == [
        1,
        0,
        5,
        2,
        6,
        7,
        4,
        3,
        3,
        6,
        1,
        2,
        4,
        0,
        7,
        5,
    ]


def test_nested_tensors_reach_the_device():
    @dataclass(frozen=True)
    class Holder:
        inner: object

    pair = namedtuple("pair", "tensor text")
    moved = to_device({"a": [Holder(pair(torch.ones(1), "kept"))]}, torch.device("meta"))["a"][0].inner
    assert moved.tensor.is_meta
    assert moved.text == "kept"


def test_cosine_warms_up_and_then_falls():
    schedule = ScheduleSettings(shape="cosine", warmup_steps=2, final_ratio=0.1)
    factors = [lr_factor(schedule, step, 6) for step in range(1, 7)]
    assert factors == pytest.approx([0.5, 1, 1, 0.8682, 0.55, 0.2318], abs=1e-4)


def test_an_error_in_a_prefetched_step_waits_until_that_step_is_due():
    loaded = []

    def load(step):
        loaded.append(step)
        return [1 / (3 - step)]

    batches = Prefetcher(map(load, range(1, 5)))
    for expected in ([0.5], [1.0]):
        assert batches.take() == expected
        batches.fetch()
        batches.fetch()
    assert loaded == [1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        batches.take()
