"""Whole commands on simulated GPUs, against the same on CPUs."""

import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hydraspeed
from hydraspeed.accelerator import pack_in_slabs
from hydraspeed.train.step import Stepper
from tests.accelerator import allocator, counting
from tests.commands import TOY, assert_same_run, here, on, summary, weights
from tests.covering import in_full
from tests.engine.oracle import build
from tests.experiments import Classifier, Contrastive, Scripted, command, points
from tests.tasks.test_lora import command as fine_tuning
from tests.tasks.tiny_models import save_model, write_chats

slow = pytest.mark.slow
HALF = "precision=bf16 half_weights=true"


@slow
@pytest.mark.covering(1)
@pytest.mark.parametrize("task", [Classifier, Scripted, Contrastive])
@pytest.mark.parametrize(
    "words",
    [
        "comm=fp16 backward=recompute",
        f"zero.stage=1 zero.offload=cpu {HALF} optim=muon",
        f"zero.stage=2 {HALF} backward=retain_graph",
        "zero.stage=2 zero.offload=cpu optim=adamw",
        f"zero.stage=3 {HALF} comm=int8",
        "zero.stage=3 zero.offload=cpu backward=recompute",
    ],
)
def test_a_run_with_validation_an_average_and_a_resume(ranks, gpus, tmp_path, task, words):
    words = [*words.split(), "batch.mbs=2", "ema.decay=0.5", "trainer.eval_every=2", "checkpoint.every=2"]
    on(ranks(2), *command(task, tmp_path / "cpu", *words, "trainer.steps=5")).ok()
    for steps in (3, 5):
        output = on(gpus(2), *command(task, tmp_path / "gpu", *words, f"trainer.steps={steps}")).ok().output
    assert "2 on GPUs, over NCCL" in output
    tolerance = 5e-3 if "precision=bf16" in words else 1e-4
    torch.testing.assert_close(weights(tmp_path / "gpu"), weights(tmp_path / "cpu"), rtol=0, atol=tolerance)
    assert summary(tmp_path / "gpu")["val_loss"] == pytest.approx(
        summary(tmp_path / "cpu")["val_loss"], abs=tolerance
    )


@slow
def test_an_offloaded_block_that_was_fetched_ahead_may_go_unused(gpus, tmp_path):
    on(gpus(2), *TOY, "zero.stage=3", "zero.offload=cpu", "trainer.steps=2", f"output_dir={tmp_path}").ok()


@slow
@pytest.mark.parametrize(
    "words", ["zero.stage=2 backward=recompute", *in_full("zero.stage=3 zero.offload=cpu task.lora.rank=2")]
)
def test_a_llama_on_chats(ranks, gpus, tmp_path, words):
    save_model(tmp_path / "base")
    write_chats(tmp_path / "chats.jsonl")
    for name, group in (("cpu", ranks(2)), ("gpu", gpus(2))):
        on(group, *fine_tuning(tmp_path / "base", tmp_path / name, *words.split())).ok()
    expected = summary(tmp_path / "cpu")["val_loss"]
    assert summary(tmp_path / "gpu")["val_loss"] == pytest.approx(expected, rel=1e-5)


@slow
def test_dropout_resumes_bit_for_bit(gpus, tmp_path):
    words = [*TOY, "task.dropout=0.3", "backward=recompute", "zero.stage=2", "schedule=constant"]
    for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
        on(gpus(2), *words, f"trainer.steps={steps}", f"output_dir={tmp_path / name}").ok()
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@slow
@pytest.mark.covering(1)
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("words", ["", HALF])
def test_an_ordinary_step_of_lm_waits_for_the_device_once(gpus, tmp_path, stage, words):
    def syncs_of_each_step():
        seen, run = [], Stepper.run

        def counted(*arguments, **options):
            with counting() as counts:
                result = run(*arguments, **options)
            seen.append(counts.syncs)
            return result

        small = "task.width=16 task.layers=2 task.context=8 batch.size=8 batch.gas=2 trainer.eval_samples=0"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Stepper, "run", counted)
            own = f"{small} {words} zero.stage={stage} trainer.steps=6"
            here(*own.split(), f"output_dir={tmp_path}").ok()
        return seen

    ordinary = gpus(2).run(syncs_of_each_step)[0][4]
    assert len(ordinary) == 1, ordinary


class OddTensors(Classifier):
    """Its data is on the GPU already, and a part of each batch is expanded."""

    def build_dataset(self, split):
        return list(zip(*(each.cuda() for each in points(split).tensors), strict=True))

    def collate(self, samples):
        return [*torch.utils.data.default_collate(samples), torch.ones(1).expand(len(samples))]


@slow
def test_batches_that_torch_cannot_pin(gpus, tmp_path):
    for task in (Classifier, OddTensors):
        on(gpus(2), *command(task, tmp_path / task.__name__, "trainer.steps=2")).ok()
    assert_same_run(tmp_path / "OddTensors", tmp_path / "Classifier")

    def first_batch_of_a_script():
        task, config = (
            OddTensors(),
            {"train_batch_size": 4, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}},
        )
        data = {"training_data": task.build_dataset("train"), "collate_fn": task.collate}
        *on_the_gpu, expanded = next(
            iter(hydraspeed.initialize(model=task.build_model(), config=config, **data)[2])
        )
        return all(each.is_cuda for each in on_the_gpu) and expanded.is_pinned()

    assert all(gpus(2).run(first_batch_of_a_script))


class Convolutional(Classifier):
    def build_model(self):
        return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.Flatten())


@slow
def test_fp32_means_fp32_unless_tf32_is_asked_for(ranks, gpus, tmp_path):
    def with_torchs_switches(name, precision):
        from torch.backends import cudnn

        cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision(precision)
        try:
            here("verify", *command(Convolutional, tmp_path / "unused", "batch.mbs=2")).ok()
            return here(*command(Convolutional, tmp_path / name, "trainer.steps=3")).ok().output
        finally:
            torch.set_float32_matmul_precision("highest")

    on(ranks(2), *command(Convolutional, tmp_path / "cpu", "trainer.steps=3")).ok()
    for name, precision in (("default", "highest"), ("tf32", "high")):
        output = gpus(2).run(with_torchs_switches, name, precision)[0]
        pairs = zip(weights(tmp_path / name).values(), weights(tmp_path / "cpu").values(), strict=True)
        is_rounded = max((own - exact).abs().max() for own, exact in pairs) > 1e-6
        assert is_rounded == ("with TF32" in output) == (name == "tf32")


class GrowingCache(Classifier):
    """Each pass frees its working space, and the next needs more. So the allocator's cache holds them all."""

    def losses(self, model, batch):
        for megabytes in range(20, 30):
            batch[0].new_empty(megabytes << 18)
        return super().losses(model, batch)


@slow
def test_the_allocators_cache_does_not_make_a_size_too_large(gpus, tmp_path):
    words = ["autotune=grid", "autotune.memory_limit_mb=100", "autotune.min_mbs=5"]
    on(gpus(2), *command(GrowingCache, tmp_path, *words)).ok()
    [trial] = map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines())
    assert trial["status"] == "ok" and 29 <= trial["peak_memory_mb"] < 100


@slow
@pytest.mark.parametrize("stage", [0, "2+offload"])
def test_pinned_memory_is_little_more_than_what_it_holds(gpus, tmp_path, stage):
    def pinned_bytes_for_a_parameter():
        before = allocator.pinned
        # Each weight is a little above a power of two.
        engine = build(
            lambda: nn.Sequential(*(nn.Linear(260, 260) for _ in range(9))),
            torch.optim.Adam,
            stage,
            reduce_bucket_mb=0.27,
        )
        engine.backward(engine(torch.ones(260, device="cuda")).sum())
        engine.step()
        engine.save_checkpoint(tmp_path)
        return (allocator.pinned - before) / sum(each.numel() for each in engine.parameters())

    # The checkpoint's weights and two moments, and with offloading the masters and the gradients.
    needed = 12 if stage == 0 else 20
    assert needed <= sum(gpus(2).run(pinned_bytes_for_a_parameter)) < 1.15 * needed


@given(st.lists(st.integers(0, 1 << 34), max_size=60))
def test_slabs_hold_each_tensor_apart_and_take_less_than_twice_the_sum(sizes):
    slabs, places = pack_in_slabs(sizes)
    spans = sorted((slab, start, start + size) for (slab, start), size in zip(places, sizes, strict=True))
    assert all(slab.bit_count() == 1 for slab in slabs)
    assert all(stop <= slabs[slab] and start % 512 == 0 for slab, start, stop in spans)
    assert all(one[0] < other[0] or one[2] <= other[1] for one, other in pairwise(spans))
    assert sum(slabs) <= 2 * sum(size + 512 for size in sizes)


def test_the_slabs_of_a_llama_of_8b():
    block = [4096 * 4096] * 2 + [4096 * 1024] * 2 + [4096 * 14336] * 3 + [4096] * 2
    sizes = [4 * each for each in [128256 * 4096] * 2 + 32 * block] * 3
    assert sum(pack_in_slabs(sizes)[0]) < 1.02 * sum(sizes)
