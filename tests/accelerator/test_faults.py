"""Two faults that only a GPU's code had. The simulation finds them in the release, and not in today's engine."""

import importlib
import sys

import pytest
import torch
from torch import nn

from benchmarks.release import PACKAGE, unpack_release
from tests.accelerator import allocator, counting
from tests.engine.test_stage_3_plans import Chosen

FAULTY = "91e370f"


def train(engine, inputs, steps):
    for _ in range(steps):
        engine.backward(engine(inputs).float().square().mean())
        engine.step()


def peak_bytes_for_a_parameter(package):
    before = allocator.allocated
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
    config = {"bf16": {"enabled": True}, "half_weights": True, "reduce_bucket_mb": 0.5}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = importlib.import_module(package).initialize(model=model, optimizer=optimizer, config=config)[0]
    train(engine, inputs := torch.ones(2, 512, device="cuda"), 1)
    with counting() as counts:
        train(engine, inputs, 1)
    return (counts.peak - before) / sum(each.numel() for each in model.parameters())


def depart_from_the_plan(package):
    config = {"zero_optimization": {"stage": 3}, "communication_data_type": "fp16"}
    optimizer = torch.optim.SGD((model := Chosen()).parameters(), 0.1)
    engine = importlib.import_module(package).initialize(model=model, optimizer=optimizer, config=config)[0]
    for model.chosen in ([0, 1, 2, 3, 4], [0, 2, 3, 4]):
        train(engine, torch.ones(2, 20, device="cuda"), 3)


@pytest.fixture
def released(gpus, tmp_path):
    if not unpack_release(tmp_path, FAULTY):
        pytest.skip(f"this is not a git clone that has the commit {FAULTY}")
    gpus(2).run(lambda: sys.path.append(str(tmp_path)))
    yield PACKAGE
    gpus(2).close()


def test_half_weights_take_18_bytes(gpus):
    assert max(gpus(2).run(peak_bytes_for_a_parameter, "hydraspeed")) < 19


def test_a_pass_that_departs_from_its_plan_has_no_race(gpus):
    gpus(2).run(depart_from_the_plan, "hydraspeed")


@pytest.mark.slow
def test_the_release_takes_27_bytes(gpus, released):
    assert gpus(2).run(peak_bytes_for_a_parameter, released) == pytest.approx([27, 27], abs=0.5)


@pytest.mark.slow
def test_the_release_has_the_race(gpus, released):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)leave_plan.*A race"):
        gpus(2).run(depart_from_the_plan, released)
