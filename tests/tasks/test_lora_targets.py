"""LoRA reaches what has to learn: experts, and the rows of tokens that the base never saw."""

import json

import peft
import pytest
import torch

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf_lm import FineTuning
from tests.commands import here, metrics, on, summary
from tests.covering import in_full
from tests.tasks.architectures import build
from tests.tasks.test_lora import LORA, command, load, train_plainly
from tests.tasks.tiny_models import chatml_loss, tokenizer, write_chats, write_lines

START, END = 257, 258


def save(folder, kind, spoil=None, **changes):
    model = build(kind, **changes)
    if spoil:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            spoil(layer.weight.data)
    model.save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    write_chats(folder / "chats.jsonl")
    return folder / "base"


def alike(table):
    table[START:] = table[-1].clone()


def averaged(table):
    table[END] = table.mean(dim=0)


def trained_in(base, targets=None, path="chats.jsonl", **options):
    task = FineTuning(str(base), str(base.parent / path), lora={"rank": 2, "targets": targets}, **options)
    return {name: each for name, each in task.build_model().named_parameters() if each.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "how"),
    [
        (True, "zero.stage=3 backward=recompute batch.mbs=1"),
        *in_full((False, "zero.stage=3"), (False, "zero.stage=2 backward=recompute"), (True, "zero.stage=1")),
    ],
)
@pytest.mark.full
def test_experts_and_untrained_tokens_learn_as_under_peft(ranks, tmp_path, tied, how):
    base, run, out = (
        save(tmp_path, "qwen3_moe", alike, tie_word_embeddings=tied),
        tmp_path / "run",
        tmp_path / "out",
    )
    on(ranks(1), *command(base, tmp_path / "first", *LORA, "optim.lr=0", steps=1)).ok()
    here("export", tmp_path / "first", out).ok()
    model = peft.PeftModel.from_pretrained(load(base), out, is_trainable=True)
    assert chatml_loss(model).item() == pytest.approx(chatml_loss(load(base)).item())
    expected = train_plainly(model, 3)

    output = on(ranks(2), *command(base, run, *LORA, "optim.lr=0.1", *how.split(), steps=3)).ok().output
    assert "<|im_start|> <|im_end|>" in output and "Warning" not in output
    assert [line["train/loss"] for line in metrics(run)] == pytest.approx(expected, rel=1e-5)
    here("export", run, out).ok()
    assert chatml_loss(load(out)).item() == pytest.approx(summary(run)["val_loss"], rel=1e-5)
    here("export", run, out, "--merge").ok()
    before, after = load(base).state_dict(), load(out).state_dict()
    torch.testing.assert_close(after, model.merge_and_unload().state_dict())
    moved = {
        name: (after[name] != each).flatten(1).any(dim=1) for name, each in before.items() if each.dim() > 1
    }
    assert moved["lm_head.weight"].nonzero().flatten().tolist() == [START, END]
    assert moved["model.layers.0.mlp.experts.down_proj"].all()


@pytest.mark.full
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_they_learn_with_half_weights_too(ranks, tmp_path, stage):
    base, run = save(tmp_path, "qwen3_moe", alike, tie_word_embeddings=True), tmp_path / "run"
    how = ["optim.lr=0.1", "precision=bf16", "half_weights=true", "backward=recompute", f"zero.stage={stage}"]
    on(ranks(2), *command(base, run, *LORA, *how, steps=5)).ok()
    here("export", run, tmp_path / "out", "--merge").ok()
    loss = chatml_loss(load(tmp_path / "out")).item()
    assert loss == pytest.approx(summary(run)["val_loss"], rel=5e-3) and loss < chatml_loss(load(base)) - 0.1


@pytest.mark.parametrize(
    ("spoil", "options", "rows"),
    [
        (None, {}, []),
        (alike, {}, [2, 2]),
        (averaged, {}, [1, 1]),
        (alike, {"targets": ["q_proj"]}, [2, 2]),
        (alike, {"path": "texts.jsonl"}, []),
        (alike, {"rules": 1}, []),
    ],
)
def test_only_untrained_tokens_that_the_data_uses_get_rows(tmp_path, spoil, options, rows):
    write_lines(tmp_path / "texts.jsonl", [{"text": "no chat"}] * 2)
    trained = trained_in(save(tmp_path, "llama", spoil), **options)
    assert [len(each) for name, each in trained.items() if "lora_" not in name] == rows


@pytest.mark.full
def test_an_adapter_on_the_head_goes_with_untrained_tokens(ranks, tmp_path):
    base, run = save(tmp_path, "llama", alike), tmp_path / "run"
    on(ranks(1), *command(base, run, *LORA, "optim.lr=0.1", "task.lora.targets=[q_proj,lm_head]")).ok()
    for flags in ([], ["--merge"]):
        here("export", run, tmp_path / "out", *flags).ok()
        assert chatml_loss(load(tmp_path / "out")).item() == pytest.approx(summary(run)["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 8), ({"targets": ["gate_proj", "up_proj", "down_proj"]}, 8), ({"rules": 1}, 0)],
)
def test_experts_get_adapters_but_not_in_a_stored_run(tmp_path, options, count):
    assert sum("experts" in name for name in trained_in(save(tmp_path, "qwen3_moe"), **options)) == count


def test_a_layer_that_is_bypassed_only_by_a_setting_takes_an_adapter(tmp_path):
    assert len(trained_in(save(tmp_path, "bloom"), ["dense"])) == 4


@pytest.mark.parametrize(
    ("kind", "target", "message"),
    [("falcon_h1", "out_proj", "would bypass an adapter"), ("qwen3_moe", "up_proj", "name both")],
)
def test_a_target_that_could_not_learn_is_refused(tmp_path, kind, target, message):
    with pytest.raises(ConfigError, match=message):
        trained_in(save(tmp_path, kind), [target])


@pytest.mark.slow
def test_a_start_that_would_lose_part_of_an_adapter_is_refused(ranks, tmp_path):
    base, texts = save(tmp_path, "llama", alike), write_lines(tmp_path / "texts.jsonl", [{"text": "a"}] * 5)
    on(ranks(1), *command(base, tmp_path / "first", *LORA, steps=1)).ok()
    for change in ("task.lora.targets=[q_proj]", f"task.path={texts}"):
        words = command(base, tmp_path / "next", *LORA, f"init.path={tmp_path / 'first'}")
        outcome = on(
            ranks(1), *(each for each in words if each.split("=")[0] != change.split("=")[0]), change
        )
        assert (outcome.status, "has no place for" in outcome.output) == (2, True), outcome.output


@pytest.mark.full
def test_trained_rows_are_resumed_and_scored_or_refused(ranks, tmp_path):
    base, run = save(tmp_path, "llama", alike), tmp_path / "run"
    for folder, steps in ((run, 1), (run, 2), (tmp_path / "whole", 2)):
        on(ranks(1), *command(base, folder, *LORA, "optim.lr=0.1", steps=steps)).ok()
    assert summary(run)["val_loss"] == summary(tmp_path / "whole")["val_loss"]
    on(ranks(1), "eval", run).ok()
    scored = json.loads((run / "eval" / "val.json").read_text())["val/loss"]
    assert scored == pytest.approx(summary(run)["val_loss"])
    write_lines(tmp_path / "chats.jsonl", [{"text": "no chat"}] * 5)
    outcome = on(ranks(1), "eval", run)
    assert outcome.status == 2, outcome.output
