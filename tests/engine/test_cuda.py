"""The CUDA and NCCL paths. NCCL refuses two ranks on one device, so gloo ranks share it."""

import importlib
import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hydraspeed.accelerator import accelerator_of
from hydraspeed.comm.algorithms import ScaledAlgorithm
from hydraspeed.comm.codec import WIRE_DTYPES, codec_for
from hydraspeed.comm.transport import Transport
from tests import experiments
from tests.commands import TOY, metrics, run, summary, weights
from tests.engine.cases import CASES
from tests.engine.oracle import TwoHeads, assert_identical, build, inputs, oracle, through_engine, zero_config
from tests.engine.test_backward import retained
from tests.engine.test_wire import BOUNDS

pytestmark = pytest.mark.gpu

for _path in sorted(Path(__file__).parent.glob("test_*.py")):
    if "@case(" in _path.read_text() and _path != Path(__file__):
        importlib.import_module(f"tests.engine.{_path.stem}")


@pytest.mark.parametrize("name", CASES)
def test_the_cases_on_two_ranks_on_one_gpu(ranks, tmp_path, name):
    check, modes, nets, all_extras = CASES[name]
    # The models take turns at half weights, for the sake of the check's time limit.
    for (turn, mode), (other, net) in itertools.product(enumerate(modes), enumerate(nets)):
        ranks(2).run(check, mode, net, tmp_path, all_extras[1 + (turn + other) % len(all_extras[1:])])


@pytest.mark.parametrize("mode", ["1+offload", "2+offload", "3+offload"])
def test_offloading_keeps_masters_and_state_in_host_memory(ranks, mode):
    def work():
        engine = build(lambda: TwoHeads().cuda(), torch.optim.Adam, mode)
        on_gpu(engine, 0, dist.get_rank())
        engine.step()
        state = engine.optimizer.state
        assert state
        assert all(master.is_pinned() and slots["exp_avg"].is_cpu for master, slots in state.items())
        return {(type(each), each.device.type) for each in engine.module.parameters()} == {
            (nn.Parameter, "cuda")
        }

    assert ranks(2).run(work) == [mode != "3+offload"] * 2


def on_gpu(engine, *where):
    first, second = engine(inputs(*where).cuda())
    engine.backward(first, retain_graph=True)
    engine.backward(second)


@pytest.mark.parametrize("wire", BOUNDS)
def test_two_ranks_on_one_gpu_equal_the_oracle(ranks, wire):
    def work():
        state = through_engine(
            on_gpu, model_class=lambda: TwoHeads().cuda(), gas=2, communication_data_type=wire
        )
        return {name: value.cpu() for name, value in state.items()}

    states = ranks(2).run(work)
    assert_identical(states)
    torch.testing.assert_close(states[0], dict(oracle(retained, 2, gas=2)), rtol=0, atol=BOUNDS[wire] + 1e-5)


@pytest.mark.parametrize("wire", BOUNDS)
def test_the_exchange_on_nccl(ranks, wire):
    def work():
        values = torch.randn(1 << 20, device="cuda") * 1e-9
        result = values.clone()
        ScaledAlgorithm(
            Transport(dist.new_group(backend="nccl")),
            codec_for(WIRE_DTYPES[wire], accelerator_of(values.device)),
        ).all_reduce(result, 0)
        return float((result - values).norm() / values.norm())

    assert ranks(1).run(work)[0] <= BOUNDS[wire]


def test_training_and_resuming_on_every_gpu(tmp_path):
    for steps in (3, 6):
        outcome = run(*TOY, "comm=fp16", f"trainer.steps={steps}", f"output_dir={tmp_path}").ok()
    assert "over NCCL" in outcome.output
    assert summary(tmp_path)["world_size"] == torch.cuda.device_count()
    assert [line["step"] for line in metrics(tmp_path)] == [1, 3, 6]


def test_nccl_is_ordered_and_connected_before_memory_is_measured():
    script = """
import os, torch, torch.distributed as dist
from hydraspeed.comm.process_groups import init_world
world = init_world()
values = torch.zeros(1 << 22, device="cuda")
free = torch.cuda.mem_get_info()[0]
dist.all_reduce(values, group=world.gradient_group)
torch.cuda.synchronize()
print(os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"], free - torch.cuda.mem_get_info()[0] < 1 << 23)
"""
    assert "1 True" in run("-c", script, program=[sys.executable]).ok().output


@pytest.mark.parametrize("stage", [0, 1, 2, 3, "2+offload"])
def test_half_weights_with_overlap_on_two_ranks_on_one_gpu(ranks, stage):
    def work(half, overlap):
        zero = zero_config(stage) | {"overlap_gather": overlap}
        engine = build(
            lambda: TwoHeads().cuda(), zero_optimization=zero, bf16={"enabled": True}, half_weights=half
        )
        for step in range(4):
            on_gpu(engine, step, dist.get_rank())
            engine.step()
        return {name: value.cpu() for name, value in engine.full_state_dict().items()}

    plain, overlapped, full = (
        ranks(2).run(work, *flags)[0] for flags in ((True, False), (True, True), (False, False))
    )
    assert_identical([plain, overlapped])
    torch.testing.assert_close(plain, full, rtol=0, atol=5e-3)


def test_an_experiment_on_the_gpus(tmp_path):
    words = ["trainer.steps=3", "batch.mbs=2", "ema.decay=0.5", "zero.stage=2", "backward=recompute"]
    run(*experiments.command(experiments.Contrastive, tmp_path, *words)).ok()
    expected = experiments.oracle(experiments.Contrastive(), 3, decay=0.5)[-1].state_dict()
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=1e-4)
    run("eval", tmp_path, "zero.stage=3").ok()
    scores = json.loads((tmp_path / "eval" / "val.json").read_text())
    assert scores["val/loss"] == pytest.approx(summary(tmp_path)["val_loss"], rel=1e-4)
