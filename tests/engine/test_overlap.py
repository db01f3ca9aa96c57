"""zero.overlap changes no bit, whoever reads a weight and however slow the link is."""

import copy
import io
import itertools
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hydraspeed.comm.transport import PointToPoint
from tests.commands import TOY, assert_same_run, here
from tests.engine.cases import Deep
from tests.engine.optimizers import Lamb
from tests.engine.oracle import build, inputs, sgd, zero_config

adam = partial(torch.optim.AdamW, lr=0.05, eps=1e-3)
HALF = {"bf16": {"enabled": True}, "half_weights": True}
SETTINGS = {
    "1": (1, {"communication_data_type": "fp16"}),
    "1 half": (1, HALF),
    "2": (2, {}),
    "2 half": (2, HALF),
}


@contextmanager
def slow_gathers(before=lambda number: time.sleep(0.004)):
    """Each gather fills its rows only after `before`, which is given the gather's number."""
    original, numbers = PointToPoint.start_all_gather, itertools.count()

    def start_all_gather(self, rows, tag):
        arriving, number = rows.clone(), next(numbers)
        works = original(self, arriving, tag)

        def wait():
            before(number)
            for work in works:
                work.wait()
            rows.copy_(arriving)

        return [SimpleNamespace(wait=wait)]

    with mock.patch.object(PointToPoint, "start_all_gather", start_all_gather):
        yield


def start(name, overlap, model_class=Deep, make_optimizer=adam, **options):
    stage, config = SETTINGS[name]
    zero = zero_config(stage) | {"overlap_gather": overlap}
    return build(
        model_class, make_optimizer, zero_optimization=zero, gradient_clipping=0.1, **config | options
    )


def step(engine, number, model=None):
    engine.backward((model or engine)(inputs(number, dist.get_rank())).float().square().mean())
    engine.step()


def assert_no_bit_changes(group, name, script=lambda engine: lambda number: step(engine, number), **options):
    """`script(engine)` returns the function that makes one step, and returns what it has read."""

    def work(overlap):
        engine = start(name, overlap, **options)
        scheduler, one_step = torch.optim.lr_scheduler.ExponentialLR(engine.optimizer, 0.5), script(engine)
        engine.lr_scheduler = scheduler
        with slow_gathers():
            return [one_step(number) for number in range(4)], engine.full_state_dict()

    for with_it, without in group.run(lambda: (work(True), work(False))):
        torch.testing.assert_close(with_it, without, rtol=0, atol=0)


@pytest.mark.covering(1)
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("make_optimizer", [adam, sgd, Lamb], ids=["adam", "sgd", "lamb"])
def test_training_is_the_same(ranks, name, make_optimizer):
    assert_no_bit_changes(ranks(3), name, make_optimizer=make_optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_also_on_two_levels_and_in_int8(ranks, name):
    assert_no_bit_changes(ranks(4, 2), name, communication_data_type="int8")


@pytest.mark.parametrize("name", ["1", "2"])
def test_a_weight_waits_for_the_buckets_that_it_shares_with_no_other(ranks, name):
    def wide():
        return nn.Sequential(nn.Linear(20, 200), nn.Tanh(), nn.Linear(200, 3))

    assert_no_bit_changes(ranks(2), name, model_class=wide)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_first_layer_runs_while_the_last_is_on_its_way(ranks, name):
    """Its module comes last in the model, so the order has to be learnt."""

    class LastFirst(Deep):
        def forward(self, x):
            x = self.b(x)
            for block in self.blocks:
                x = block(x)
            return x

    def work():
        engine, first_has_run, sent = (
            start(name, True, LastFirst, reduce_bucket_mb=0.0005),
            threading.Event(),
            [],
        )
        for number in range(3):
            step(engine, number)

        def hold_back_the_last(number):
            sent.append(number)
            # Its two tensors lie in two buckets, which threads may start a little out of turn.
            assert number < 4 or first_has_run.wait(20)

        engine.backward(engine(inputs(4, 0)).float().sum())
        with slow_gathers(hold_back_the_last):
            engine.step()
            engine.module.b.register_forward_hook(lambda *_: first_has_run.set())
            engine(inputs(5, 0))
        return len(sent)

    assert min(ranks(2).run(work)) > 4


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def unseen(weight):
    """As an extension or TorchScript reads it."""
    with torch._C.DisableTorchFunctionSubclass():
        return weight.detach().clone()


READERS = {
    "attribute": lambda engine, kept: unseen(engine.module.b.weight),
    "reference": lambda engine, kept: kept.detach().clone(),
    "in a list": lambda engine, kept: torch.stack([kept, kept]).detach(),
    "parameters": lambda engine, kept: [each.data.clone() for each in engine.parameters()],
    "state_dict": lambda engine, kept: copy.deepcopy(dict(engine.module.state_dict())),
    "copy": lambda engine, kept: [copy.deepcopy(engine.module).b.weight, copy.deepcopy(kept)],
    "pickle": lambda engine, kept: saved_and_loaded(engine.module).b.weight,
    "one rank": lambda engine, kept: kept.detach().clone() if dist.get_rank() else None,
    "edit": lambda engine, kept: kept.data.mul_(0.5).clone(),
    "load": lambda engine, kept: (
        not engine.module.b.load_state_dict({"weight": torch.eye(20) / 3}, strict=False)
    ),
}


@pytest.mark.covering(1)
@pytest.mark.parametrize("name", ["1", "2 half", pytest.param("1 half", marks=pytest.mark.slow)])
@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_a_weight_waits(ranks, name, reader):
    def script(engine):
        kept = engine.module.b.weight
        return lambda number: step(engine, number) or READERS[reader](engine, kept)

    assert_no_bit_changes(ranks(2), name, script)


def with_a_view(engine):
    view = engine.module.b.weight.detach().t()
    return lambda number: step(engine, number) or view.clone()


def compiled(engine):
    torch.compiler.reset()
    model = torch.compile(engine.module, backend="eager")
    return lambda number: step(engine, number, lambda x: engine._engine.forward(lambda: model(x)))


def with_compiled_blocks(engine):
    torch.compiler.reset()
    for block in engine.module.blocks:
        block.forward = torch.compile(block.forward, backend="eager")
    return partial(step, engine)


def clips_by_hand(engine):
    def one_step(number):
        engine.backward(engine(inputs(number, dist.get_rank())).float().square().mean())
        norm = nn.utils.clip_grad_norm_(engine.parameters(), 0.01)
        engine.step()
        return norm

    return one_step


def two_passes(engine):
    def one_step(number):
        engine(inputs(number, dist.get_rank(), 1)).float().sum().backward()
        engine.backward(engine(inputs(number, dist.get_rank(), 2)).float().sum())
        step(engine, number)

    return one_step


def two_engines(engine):
    other = start("2 half", engine._engine.settings.overlap, seed=1)
    return lambda number: step(other, number) or step(engine, number)


@pytest.mark.covering(1)
@pytest.mark.parametrize("name", ["1", "2 half"])
@pytest.mark.parametrize(
    "script", [with_a_view, compiled, with_compiled_blocks, clips_by_hand, two_passes, two_engines]
)
def test_scripts_that_no_module_sees(ranks, name, script):
    assert_no_bit_changes(ranks(2), name, script)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["zero.stage=2 comm=fp16", "zero.stage=1 precision=bf16 half_weights=true backward=pcgrad"]
)
def test_the_trainer_validates_and_saves_the_finished_update(ranks, tmp_path, settings):
    words = [
        *TOY,
        *settings.split(),
        "trainer.steps=7",
        "trainer.eval_every=3",
        "checkpoint.every=2",
        "comm.bucket_mb=0.002",
    ]

    def train(flag):
        with slow_gathers():
            return here(*words, f"zero.overlap={flag}", f"output_dir={tmp_path / flag}")

    for flag in ("true", "false"):
        ranks(2).run(train, flag)[0].ok()
    assert_same_run(tmp_path / "true", tmp_path / "false")
