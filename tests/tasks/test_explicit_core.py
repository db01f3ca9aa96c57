"""The built-in tasks' models keep the core's contract: watching them changes no bit."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hydra.utils import instantiate
from omegaconf import OmegaConf
from safetensors.torch import load_file

import hydraspeed
from hydraspeed.comm.process_groups import init_world
from hydraspeed.config.engine import EngineSettings
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.state import full_state_dict
from hydraspeed.tasks.protocol import Task
from tests.commands import ROOT, assert_same_run, here, on, weights
from tests.engine.test_overlap import slow_gathers
from tests.tasks.architectures import KINDS, build
from tests.tasks.test_architectures import IN_CI, NOT_BUILT, REFUSED
from tests.tasks.test_lora import command
from tests.tasks.tiny_models import tokenizer, write_chats

SETTINGS = EngineSettings(stage=2, overlap=True, precision="bf16", half_weights=True)
SMALL = {"lm": "task.width=16 task.layers=2 task.context=8", "word2vec": "task.width=8"}


def trained(kind, engine_class):
    model = build(kind)
    engine = engine_class(model, torch.optim.SGD(model.parameters(), 0.1), init_world(), SETTINGS)
    tokens, losses = torch.arange(3, 9)[None] + dist.get_rank(), []
    # A weight that is read too early still has its old values.
    with slow_gathers(lambda number: None):
        for is_training in (True, False, True, True):
            with torch.set_grad_enabled(model.train(is_training).training):
                losses.append(
                    engine.forward(
                        lambda: model(input_ids=tokens, use_cache=False).logits.float().logsumexp(2).mean()
                    )
                )
            if is_training:
                engine.backward(losses[-1], last=True)
                engine.reduce()
                engine.step()
        return [each.detach() for each in losses], full_state_dict(engine)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(each, marks=pytest.mark.slow if each in IN_CI else pytest.mark.full)
        for each in KINDS
        if each not in {*NOT_BUILT, *REFUSED}
    ],
)
def test_hf_lms_architectures_up_to_stage_2(ranks, kind):
    def compare():
        watched = trained(kind, ImplicitEngine)
        torch.testing.assert_close(trained(kind, Engine), watched, rtol=0, atol=0, equal_nan=True)

    ranks(2).run(compare)


@pytest.mark.slow
@pytest.mark.covering(1)
@pytest.mark.parametrize("task", SMALL)
@pytest.mark.parametrize(
    "words", ["zero.stage=1 ema.decay=0.5", "zero.stage=2 precision=bf16 half_weights=true", "zero.stage=3"]
)
def test_the_other_tasks_at_every_stage(ranks, tmp_path, task, words):
    def train(name):
        own = f"task={task} {SMALL[task]} {words} trainer.steps=4 trainer.eval_every=2 trainer.eval_samples=8"
        with (
            slow_gathers(lambda number: None),
            mock.patch.object(ImplicitEngine, "step", autospec=True, side_effect=ImplicitEngine.step) as step,
            mock.patch.object(Task, "is_explicit_at", return_value=False)
            if name == "watched"
            else nullcontext(),
        ):
            here(*own.split(), f"output_dir={tmp_path / name}").ok()
        return step.call_count

    assert [ranks(2).run(train, name)[0] for name in ("core", "watched")] == [0, 4]
    assert_same_run(tmp_path / "core", tmp_path / "watched")


@pytest.mark.slow
def test_validation_leaves_rwkvs_weights_as_they_are(ranks, tmp_path):
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    model = build("rwkv", rescale_every=1)
    for block in model.rwkv.blocks:
        torch.nn.init.normal_(block.feed_forward.value.weight)
    model.save_pretrained(base)
    tokenizer().save_pretrained(base)
    write_chats(tmp_path / "chats.jsonl")
    on(ranks(1), *command(base, run, "optim.lr=1e-12", "task.context=128")).ok()
    here("export", run, out).ok()
    torch.testing.assert_close(load_file(out / "model.safetensors"), load_file(base / "model.safetensors"))
    assert type(model.config).from_pretrained(out).rescale_every == 1


@pytest.mark.slow
def test_a_built_in_task_that_is_given_as_an_object_is_watched(ranks, tmp_path):
    def fit():
        task = instantiate(OmegaConf.load(ROOT / "conf" / "task" / "word2vec.yaml"), width=8)
        task.after_step = lambda model, run: model.centres.weight.zero_()
        hydraspeed.fit(["trainer.steps=2", "trainer.eval_samples=0", f"output_dir={tmp_path}"], task=task)

    ranks(1).run(fit)
    assert not weights(tmp_path)["centres.weight"].any()
