"""Chat models through the commands: whole and with LoRA, against transformers and peft."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.train.saved import saved_steps
from tests import manual
from tests.commands import ROOT, here, metrics, on, run, summary
from tests.covering import in_full
from tests.tasks.test_passes import NO_DROPOUT
from tests.tasks.tiny_models import CHATML, CHATS, chatml_loss, save_model, write_chats

LORA = ["task.lora.rank=2", "task.lora.alpha=6"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_chats(folder / "chats.jsonl")
    return save_model(folder / "model", tie_word_embeddings=True, shard="8KB")


def command(model, folder, *words, steps=2):
    path = model.parent / "chats.jsonl"
    task = [
        "task=hf_lm",
        f"task.model={model}",
        f"task.path={path}",
        f"task.val_path={path}",
        f"batch.size={len(CHATS)}",
    ]
    return [
        *task,
        "optim=sgd",
        "optim.lr=0.1",
        "schedule=constant",
        "trainer.log_every=1",
        f"trainer.steps={steps}",
        *words,
        f"output_dir={folder}",
    ]


def train_plainly(model, steps=2):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(steps):
        (loss := chatml_loss(model)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


@pytest.fixture(scope="module")
def with_peft(ranks, base, tmp_path_factory):
    """From the first adapter that a run has."""
    folder = tmp_path_factory.mktemp("first")
    on(ranks(1), *command(base, folder, *LORA, "optim.lr=0", steps=1)).ok()
    here("export", folder, folder / "adapter").ok()
    model = peft.PeftModel.from_pretrained(load(base), folder / "adapter", is_trainable=True)
    return train_plainly(model), model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "how"),
    [
        (2, "zero.stage=0"),
        (3, "zero.stage=3 backward=recompute batch.mbs=1"),
        *in_full(
            (2, "zero.stage=1 batch.balance=false backward=recompute"),
            (2, "zero.stage=2 batch.mbs=2 zero.offload=cpu"),
        ),
    ],
)
def test_lora_is_pefts_and_exports_both_ways(ranks, base, with_peft, tmp_path, size, how):
    expected, model = with_peft
    assert "Warning" not in on(ranks(size), *command(base, tmp_path, *LORA, *how.split())).ok().output
    assert [line["train/loss"] for line in metrics(tmp_path)] == pytest.approx(expected, rel=1e-5)
    saved = Checkpoint(saved_steps(tmp_path)[2]).tensors_under("model/")
    assert len(saved) == 2 * 7 * 2 and all("lora_" in name for name in saved)

    here("export", tmp_path, tmp_path / "adapter").ok()
    torch.testing.assert_close(
        load_file(tmp_path / "adapter" / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model)
    )
    here("export", tmp_path, tmp_path / "merged", "--merge").ok()
    for name in ("adapter", "merged"):
        exported = load(tmp_path / name)
        assert chatml_loss(exported).item() == pytest.approx(summary(tmp_path)["val_loss"], rel=1e-5)
    # The base would write on past the end of its answer.
    assert exported.generation_config.eos_token_id == [0, 258]
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    here("export", tmp_path, tmp_path / "adapter", "--merge").ok()
    assert not list((tmp_path / "adapter").glob("adapter*"))
    assert "holds the base model" in here("export", tmp_path, base, "--merge", "--force").output


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, *in_full(0, 3)])
def test_with_half_weights(ranks, base, with_peft, tmp_path, stage):
    on(
        ranks(2),
        *command(
            base,
            tmp_path,
            *LORA,
            f"zero.stage={stage}",
            "precision=bf16",
            "half_weights=true",
            "backward=recompute",
        ),
    ).ok()
    found, expected = [line["train/loss"] for line in metrics(tmp_path)], with_peft[0]
    assert found[0] == pytest.approx(expected[0], rel=5e-3)
    assert found[0] - found[1] == pytest.approx(expected[0] - expected[1], rel=0.2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        pytest.param(
            "mixtral", {"num_local_experts": 2, "router_aux_loss_coef": 0.0}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_whole_model_at_stage_3_with_a_template_of_the_users(ranks, tmp_path, kind, settings):
    model = save_model(tmp_path / "model", kind, template=None, **settings)
    write_chats(tmp_path / "chats.jsonl")
    (tmp_path / "own.jinja").write_text(CHATML)
    output = (
        on(
            ranks(2),
            *command(model, tmp_path / "run", "zero.stage=3", f"task.chat_template={tmp_path / 'own.jinja'}"),
        )
        .ok()
        .output
    )
    assert "whole on each rank" not in output
    (tmp_path / "own.jinja").unlink()
    assert "no LoRA adapter" in here("export", tmp_path / "run", tmp_path / "out", "--merge").output
    here("export", tmp_path / "run", tmp_path / "out").ok()
    train_plainly(plain := load(model))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML
    assert exported.generation_config.eos_token_id == [0, 258]


def test_chosen_layers_of_gpt2_are_merged(ranks, tmp_path):
    model = save_model(tmp_path / "model", "gpt2", **NO_DROPOUT)
    write_chats(tmp_path / "chats.jsonl")
    on(ranks(2), *command(model, tmp_path / "run", *LORA, "task.lora.targets=[attn.c_proj,c_fc]")).ok()
    here("export", tmp_path / "run", tmp_path / "out", "--merge").ok()
    before, after = load(model).state_dict(), load(tmp_path / "out")
    assert sum(not torch.equal(each, before[name]) for name, each in after.state_dict().items()) == 4
    assert chatml_loss(after).item() == pytest.approx(summary(tmp_path / "run")["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_resume_is_exact_and_notices_a_changed_base(ranks, base, with_peft, tmp_path):
    model, folder = shutil.copytree(base.parent, tmp_path / "copy") / "model", tmp_path / "run"
    on(ranks(2), *command(model, folder, *LORA, steps=1)).ok()
    on(ranks(2), *command(model, folder, *LORA, "zero.stage=3")).ok()
    assert [line["train/loss"] for line in metrics(folder)] == pytest.approx(with_peft[0], rel=1e-5)
    on(ranks(1), "eval", folder, f"task.val_path={write_chats(tmp_path / 'two.jsonl', CHATS[:2])}").ok()
    scored = json.loads((folder / "eval" / "val.json").read_text())["val/loss"]
    assert scored == pytest.approx(chatml_loss(with_peft[1], CHATS[:2]).item(), rel=1e-5)
    assert (
        "Warning"
        not in on(ranks(1), *command(model, tmp_path / "next", *LORA, f"init.path={folder}", steps=1))
        .ok()
        .output
    )
    assert metrics(tmp_path / "next")[0]["train/loss"] == pytest.approx(summary(folder)["val_loss"], rel=1e-5)

    shard = sorted(model.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    for words in (
        command(model, folder, *LORA, steps=3),
        ["eval", folder],
        ["export", folder, tmp_path / "out"],
    ):
        outcome = on(ranks(1), *words)
        assert (outcome.status, "has changed since" in outcome.output) == (2, True), outcome.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task.lora.alpha=4", "no effect without task.lora.rank"),
        ("task.lora.rank=0", "task.lora.rank: must be"),
        ("task.lora.rank=2 task.lora.targets=qproj", "Did you mean 'q_proj'"),
        ("task.lora.rank=2 task.lora.targets=lm_head", "tied to the embeddings"),
        ("task.lora.rank=2 init.path=MODEL", "holds weights of the frozen base"),
    ],
)
def test_refusals(ranks, base, tmp_path, words, message):
    outcome = on(ranks(1), *command(base, tmp_path, *words.replace("MODEL", str(base)).split()))
    assert (outcome.status, message in outcome.output) == (2, True), outcome.output


@pytest.mark.slow
def test_the_readmes_commands_train_and_export(base, tmp_path, monkeypatch, manuals_lines):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    train, export = map(manual.arguments, manuals_lines)
    run(*train, f"task.model={base}", "batch.size=2", "trainer.steps=2").ok()
    here(*export).ok()
    assert not torch.equal(*(load(each).model.layers[0].mlp.up_proj.weight for each in (base, export[2])))


@pytest.mark.slow
@pytest.mark.parametrize("downloads", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_manuals_page_leads_to_a_model_that_answers(
    base, tmp_path, monkeypatch, manuals_lines, downloads
):
    monkeypatch.chdir(tmp_path)
    write_chats(tmp_path / "chats.jsonl")
    train, *rest = map(manual.arguments, manuals_lines)
    train += [] if downloads else [f"task.model={base}"]
    run(*train, "batch.size=2", "trainer.steps=2").ok()
    for words in rest:
        here(*words).ok()
    [block], names = manual.blocks("fine-tune.md", "python"), {}
    exec(block, names)
    assert len(names["answer"].split()) > downloads
