"""Each causal architecture of transformers: its exports, loaded as the published class, have the run's loss."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from hydraspeed import hf
from hydraspeed.tasks.hf import sampling
from hydraspeed.tasks.hf.quantize import as_quantized
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.run import Run
from tests.commands import here, metrics, on, summary
from tests.tasks.architectures import KINDS, build
from tests.tasks.test_lora import LORA, command
from tests.tasks.tiny_models import chatml_loss, tokenizer, write_chats

# Stacked experts beside shared ones, Mamba layers, and a vision tower.
IN_CI = ("deepseek_v3", "falcon_h1", "qwen3_5")
REFUSED = dict.fromkeys(("cpmant", "prophetnet", "xlnet"), "not causal") | {"emu3": "lacks 21 weights"}
NOT_BUILT = {
    "gemma3n": "Its vision tower needs timm.",
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "It drafts from another model's states."
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "It predicts sound, not text."),
}


def shapes_in(folder):
    return {name: each.shape for name, each in load_file(folder / "model.safetensors").items()}


@torch.no_grad()
def loss_of(model):
    return pytest.approx(chatml_loss(model.eval()).item(), rel=2e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["full", "lora"])
@pytest.mark.parametrize(
    "kind",
    [pytest.param(each, marks=pytest.mark.slow if each in IN_CI else pytest.mark.full) for each in KINDS],
)
def test_an_export_has_the_runs_loss(ranks, tmp_path, kind, how):
    if kind in NOT_BUILT:
        pytest.skip(NOT_BUILT[kind])
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    (model := build(kind)).save_pretrained(base)
    tokenizer().save_pretrained(base)
    write_chats(tmp_path / "chats.jsonl")
    words = command(base, run, "optim.lr=0.5", "task.context=128", *(LORA if how == "lora" else ()))
    outcome = on(ranks(1), *words)
    if kind in REFUSED:
        assert (outcome.status, REFUSED[kind] in outcome.output) == (2, True), outcome.output
        assert not metrics(run)
        return
    outcome.ok()
    load, trained = type(model).from_pretrained, summary(run)["val_loss"]
    before = loss_of(load(base))
    assert metrics(run)[0]["train/loss/lm"] == before != trained

    here("export", run, out, *(["--merge"] if how == "lora" else [])).ok()
    exported, report = load(out, output_loading_info=True)
    assert trained == loss_of(exported)
    assert not any(report.values()) and shapes_in(out) == shapes_in(base)
    if how == "lora":
        here("export", run, out).ok()
        assert trained == loss_of(peft.PeftModel.from_pretrained(load(base), out))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [each for each in KINDS if each not in NOT_BUILT | REFUSED])
@torch.no_grad()
def test_answers_are_drawn_from_the_logits_that_training_has(tmp_path, kind):
    build(kind).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    task, prompts = hf.ModelTask(str(tmp_path)), [[5, 9, 30, 7, 8, 40, 41, 42, 43], [6]]
    model, settings = task.build_model().eval(), sampling.Sampling(2, 6, 0.05, (), (0, 1))
    for prompt, answers in zip(prompts, task.generate(model, prompts, Run(), 2, 6, 0.05), strict=True):
        for begun, answer in zip(sampling._begun(prompt, settings), answers, strict=True):
            logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            assert [sampling.draw(each[None], 0.05, [begun.draws]).item() for each in logits] == answer


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [each for each in KINDS if each not in NOT_BUILT | REFUSED])
def test_a_4_bit_base_has_the_loss_of_its_dequantized_weights(tmp_path, kind):
    build(kind).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    chats = str(write_chats(tmp_path / "chats.jsonl"))
    task = FineTuning(str(tmp_path), chats, context=128, val_fraction=0, lora={"rank": 2}, quantize="nf4")
    model, batch = task.build_model().eval(), task.collate(list(task.build_dataset("train")))
    loss = task.losses(model, batch)["lm"] / task.counts(batch)["lm"]
    base, plain = task._pretrained, task._pretrained.load_model()
    weights = as_quantized(base.skeleton(), base.weights(base.skeleton()))
    plain.load_state_dict({name: each.read() for name, each in weights.items()})
    assert loss.requires_grad and loss.item() == loss_of(plain)
