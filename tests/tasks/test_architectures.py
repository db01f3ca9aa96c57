"""Each causal architecture of transformers: its exports, loaded as the published class, have the run's loss."""

import peft
import pytest
import torch
from safetensors.torch import load_file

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
