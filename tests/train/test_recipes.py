"""Muon, the wsd schedule, skipped spikes and the count of a model's arithmetic."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import hydraspeed
from hydraspeed.config.schema import ScheduleSettings
from hydraspeed.data.order import Order
from hydraspeed.optim import Muon
from hydraspeed.tasks.gpt import GPT
from hydraspeed.tracking.flops import flops_per_token, peak_flops
from hydraspeed.train.schedule import lr_factor
from tests.commands import assert_same_run, metrics, on, summary, weights
from tests.experiments import Classifier, command, mean_loss, points, tower


def with_torch(model, matrices, steps, scale, **rates):
    """torch's own Muon beside its AdamW."""
    rest = [each for each in model.parameters() if each not in set(matrices)]
    optimizers = [
        torch.optim.Muon(matrices, rates["muon"], rates["decay"], adjust_lr_fn=scale),
        torch.optim.AdamW(rest, rates["adam"], (0.9, 0.95), weight_decay=rates["decay"]),
    ]
    for step in range(steps):
        mean_loss(Classifier(), model, batch_of(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            # torch iterates in bf16, which magnifies noise where a gradient has a low rank.
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def batch_of(step):
    return points("train")[[Order(40, 0)[10 * step + offset].number for offset in range(10)]]


def assert_moved_alike(found, expected, first):
    for name, start in first.items():
        assert (found[name] - expected[name]).norm() < 1e-3 * (expected[name] - start).norm(), name


class WithBlocks(Classifier):
    def blocks(self, model):
        return model[1]


MUON = ["optim=muon", "optim.lr=0.01"]


@pytest.fixture(scope="module")
def alone(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("muon")
    on(ranks(1), *command(WithBlocks, folder, *MUON, "trainer.steps=4")).ok()
    return weights(folder)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(alone):
    torch.manual_seed(0)
    first = copy.deepcopy((model := tower(3)).state_dict())
    matrices = [block[0].weight for block in model[1]]
    assert_moved_alike(
        alone, with_torch(model, matrices, 4, "match_rms_adamw", muon=0.01, adam=0.01, decay=0.1), first
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [(2, 3), pytest.param(3, 1, marks=pytest.mark.slow), pytest.param(1, 0, marks=pytest.mark.slow)],
)
def test_muon_is_the_same_sharded_and_resumed(alone, ranks, tmp_path, before, after):
    on(
        ranks(2),
        *command(WithBlocks, tmp_path, *MUON, "trainer.steps=2", f"zero.stage={before}", "batch.mbs=2"),
    ).ok()
    on(ranks(3), *command(WithBlocks, tmp_path, *MUON, "trainer.steps=4", f"zero.stage={after}")).ok()
    torch.testing.assert_close(weights(tmp_path), alone)


def test_muon_in_a_deepspeed_config(ranks):
    def work():
        torch.manual_seed(0)
        plain = copy.deepcopy(model := tower(3))
        first = copy.deepcopy(plain.state_dict())
        optimizer = {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.003}}
        config = {"optimizer": optimizer, "zero_optimization": {"stage": 2}, "gradient_clipping": 1.0}
        engine, built, *_ = hydraspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
        assert isinstance(built, Muon)
        for step in range(3):
            engine.backward(mean_loss(Classifier(), engine, batch_of(step)))
            engine.step()
        matrices = [each for each in plain.parameters() if each.dim() == 2]
        assert_moved_alike(
            engine.full_state_dict(),
            with_torch(plain, matrices, 3, "original", muon=0.02, adam=0.003, decay=0),
            first,
        )

    ranks(2).run(work)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        (4, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (None, [0.5, *[1] * 8, 0.5]),
        (0, [0.5, *[1] * 9]),
        (99, [0.5, 1, *(each / 8 for each in range(8, 0, -1))]),
    ],
)
def test_wsd(decay, expected):
    schedule = ScheduleSettings(shape="wsd", warmup_steps=2, decay_steps=decay, final_ratio=0)
    assert [lr_factor(schedule, step, 10) for step in range(1, 11)] == expected


@pytest.mark.slow
def test_a_cooldown_that_branches_off_is_the_run_that_was_planned_so(ranks, tmp_path):
    wsd = [*MUON, "schedule=wsd", "schedule.warmup_steps=1", "schedule.decay_steps=2"]
    on(
        ranks(2),
        *command(
            WithBlocks,
            tmp_path / "long",
            *wsd,
            "trainer.steps=7",
            "checkpoint.every=3",
            "checkpoint.keep=null",
        ),
    ).ok()
    on(ranks(2), *command(WithBlocks, tmp_path / "short", *wsd, "trainer.steps=5")).ok()
    start = [f"init.path={tmp_path / 'long' / 'checkpoints' / 'step-00000003'}", "init.load=all"]
    on(ranks(2), *command(WithBlocks, tmp_path / "branch", *wsd, "trainer.steps=5", *start)).ok()
    torch.testing.assert_close(weights(tmp_path / "branch"), weights(tmp_path / "short"), rtol=0, atol=0)


class Spiking(Classifier):
    def losses(self, model, batch, run):
        return {
            "label": super().losses(model, batch)["label"] * (1000 if model.training and run.step == 8 else 1)
        }


@pytest.mark.parametrize("how", ["zero.stage=3", "comm=fp16"])
@pytest.mark.slow
def test_a_spike_is_skipped_on_all_ranks_also_just_after_a_resume(ranks, tmp_path, how):
    common = [
        how,
        "backward.skip_spikes=20",
        "trainer.log_every=1",
        "trainer.eval_every=1",
        "optim.momentum=0.9",
    ]
    for name, steps in (("whole", 9), ("parts", 7), ("parts", 9)):
        output = (
            on(ranks(2), *command(Spiking, tmp_path / name, *common, f"trainer.steps={steps}")).ok().output
        )
    assert "1 skipped for a gradient that was a spike" in output
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    seventh, eighth, ninth = metrics(tmp_path / "whole")[-3:]
    assert seventh["val/loss"] == eighth["val/loss"] != ninth["val/loss"]
    assert (
        seventh["train/skipped_spikes"],
        ninth["train/skipped_spikes"],
        summary(tmp_path / "whole")["skipped_steps"],
    ) == (0, 1, 1)


def test_the_count_of_flops_is_that_of_the_models_matrix_products():
    from torch.utils.flop_counter import FlopCounterMode

    model = GPT(11, 8, 2, 2, 16, 0.0, False)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 8, dtype=torch.long)).sum().backward()
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 8 * flops_per_token(model)
    names = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA L40",
        "NVIDIA A10G",
    )
    assert [peak_flops(name) for name in names] == [989e12, 756e12, 312e12, None, None]
