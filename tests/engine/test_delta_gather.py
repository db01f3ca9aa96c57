"""zero.delta_gather changes no bit."""

import warnings
from functools import cached_property, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.wire_bytes import kernel_bytes
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError
from tests.accelerator import counting
from tests.commands import TOY, here, metrics, on, weights
from tests.engine.optimizers import Lamb
from tests.engine.oracle import build, inputs, zero_config
from tests.experiments import Classifier, command

HALF = ["precision=bf16", "half_weights=true"]


def model():
    return nn.Sequential(nn.Linear(20, 150), nn.Tanh(), nn.Linear(150, 150), nn.Tanh(), nn.Linear(150, 3))


def start(delta, mode=2, lr=1e-4, precision="bf16", optimizer=torch.optim.AdamW, **zero):
    config = {precision: {"enabled": True}, "half_weights": True, "reduce_bucket_mb": 0.03}
    config[precision] |= {"loss_scale": 8} if precision == "fp16" else {}
    zero |= zero_config(mode) | {"delta_gather": delta}
    return build(model, partial(optimizer, lr=lr), zero_optimization=zero, **config)


def step(engine, number):
    engine.backward(engine(inputs(number, dist.get_rank()).to(engine.device)).float().square().mean())
    engine.step()


def bits(engine):
    """As this rank's passes read them."""
    return torch.cat([each.detach().flatten() for each in engine.parameters()]).view(torch.int16).cpu()


def assert_no_bit_changes(between=lambda engine, number: None, **options):
    """Returns the bytes with deltas, against those without."""
    engines = [start(delta, **options) for delta in (False, True)]
    for number in range(4):
        for engine in engines:
            between(engine, number)
            step(engine, number)
        assert torch.equal(*map(bits, engines))
    whole, deltas = (engine._engine.exchange.bytes_sent for engine in engines)
    return deltas / whole


@pytest.mark.covering(1)
@pytest.mark.parametrize("place", ["2 CPUs", "3 CPUs", "2 GPUs", "4 CPUs in 2 groups"])
@pytest.mark.parametrize("mode", [1, 2, "1+offload", "2+offload"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("lr", [1e-6, 1e-4, 1e-3])
def test_every_rank_has_the_same_bits_for_fewer_bytes(request, place, mode, precision, overlap, lr):
    group = request.getfixturevalue("gpus" if "GPU" in place else "ranks")(int(place[0]))
    options = {"mode": mode, "precision": precision, "overlap_gather": overlap, "lr": lr}
    options |= {"mics_shard_size": 2} if "groups" in place else {}
    assert max(group.run(partial(assert_no_bit_changes, **options))) < 1


def test_with_an_optimizer_that_takes_whole_weights(ranks):
    assert max(ranks(2).run(partial(assert_no_bit_changes, optimizer=lambda weights, lr: Lamb(weights)))) < 1


def test_weights_that_change_altogether_travel_whole(ranks):
    def scramble(engine, number):
        for group in engine.optimizer.param_groups:
            group["lr"], group["weight_decay"] = 1.0, 2.0  # Each changes its sign.

    assert ranks(2).run(assert_no_bit_changes, scramble) == [pytest.approx(1, abs=0.02)] * 2


def test_a_rank_that_has_drifted_is_put_right_and_reported(ranks):
    def drift(engine, number):
        if number == 2 and dist.get_rank() == 1:
            # As a fault of the memory would, unseen by whatever watches the script.
            engine._engine.wait_for_params()
            engine._engine.sender._weights.view(torch.int16)[5] ^= 4

    def work():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert_no_bit_changes(drift)
        return sum("did not all have the same weights" in str(each.message) for each in seen)

    assert ranks(2).run(work) == [1, 1]


def test_edits_and_a_loaded_checkpoint_are_no_drift(ranks, tmp_path):
    def between(engine, number):
        if number == 1:
            engine.save_checkpoint(tmp_path / str(engine._engine.settings.delta_gather))
        if number == 2:
            with torch.no_grad():
                engine.module[2].weight.mul_(0.5)
        if number == 3:
            engine.load_checkpoint(tmp_path / str(engine._engine.settings.delta_gather))

    def work():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "zero.delta_gather")
            assert_no_bit_changes(between)

    ranks(2).run(work)


def test_the_bytes_that_are_counted_are_those_that_the_kernel_sends(ranks):
    def work():
        engine = start(True)
        step(engine, 0)
        engine._engine.exchange.bytes_sent, before = 0, kernel_bytes()
        step(engine, 1)
        return (kernel_bytes() - before) / engine._engine.exchange.bytes_sent

    # Messages this small have their headers, and the ranks' flags beside them.
    assert all(1 <= each < 1.15 for each in ranks(2).run(work))


def test_it_waits_for_the_gpu_once_more(gpus):
    def syncs(delta):
        engine = start(delta, overlap_gather=True)
        step(engine, 0)
        with counting() as counts:
            step(engine, 1)
        return len(counts.syncs)

    assert gpus(2).run(lambda: syncs(True) - syncs(False)) == [1, 1]


@pytest.mark.slow
def test_a_run_with_an_average_may_turn_it_on_as_it_resumes(ranks, tmp_path):
    words = [*TOY, *HALF, "zero.stage=1", "ema.decay=0.5", "schedule=constant", "trainer.eval_every=2"]
    for name, steps, delta in (("whole", 6, False), ("deltas", 2, False), ("deltas", 6, True)):
        own = [f"trainer.steps={steps}", f"zero.delta_gather={delta}", f"output_dir={tmp_path / name}"]
        on(ranks(2), *words, *own).ok()
    torch.testing.assert_close(weights(tmp_path / "deltas"), weights(tmp_path / "whole"), rtol=0, atol=0)
    whole, deltas = (metrics(tmp_path / name)[-1] for name in ("whole", "deltas"))
    assert deltas["val/loss"] == whole["val/loss"] and deltas["comm/bytes"] < 0.8 * whole["comm/bytes"]


class HoldsItsModel(Classifier):
    @cached_property
    def model(self):
        return super().build_model().bfloat16().float()

    def build_model(self):
        return self.model


@pytest.mark.slow
def test_trials_move_the_weights_and_put_them_back(ranks, tmp_path):
    def rates_of_the_steps(words):
        with mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as steps:
            here(*words).ok()
        return {call.args[0].optimizer.param_groups[0]["lr"] for call in steps.call_args_list}

    words = [*HALF, "zero.stage=1", "zero.delta_gather=true", "batch.size=2", "trainer.steps=2"]
    for mbs in ("1", "auto"):
        own = command(HoldsItsModel, tmp_path / mbs, *words, f"batch.mbs={mbs}")
        assert 0 not in ranks(2).run(rates_of_the_steps, own)[0]
    torch.testing.assert_close(weights(tmp_path / "auto"), weights(tmp_path / "1"), rtol=0, atol=0)


@pytest.mark.parametrize("words", [["zero.stage=1"], HALF, [*HALF, "zero.stage=3"]])
def test_it_is_refused_where_it_has_no_effect(tmp_path, words):
    outcome = here(*TOY, "zero.delta_gather=true", *words, f"output_dir={tmp_path}")
    assert outcome.status != 0 and "zero.delta_gather needs half weights" in outcome.output


def test_a_json_config_has_the_key(ranks, tmp_path):
    def work():
        with pytest.raises(ConfigError, match="half_weights=true"):
            build(zero_optimization={"stage": 2, "delta_gather": True})

    ranks(2).run(work)
    (path := tmp_path / "ds.json").write_text(
        '{"bf16": {"enabled": true}, "half_weights": true, "zero_optimization": {"stage": 2, "delta_gather": true}}'
    )
    assert "delta_gather: true" in here("convert", path).ok().output
