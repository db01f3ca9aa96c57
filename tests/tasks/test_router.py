"""A mixture of experts gets transformers' balancing loss of the whole step, under any split."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from hydraspeed.tasks.hf.chat import token_ids
from tests.commands import metrics, on
from tests.covering import in_full
from tests.tasks.tiny_models import CHATS, chatml_loss, samples_of, save_model, write_chats

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
KINDS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def train(group, folder, kind, words="", **settings):
    base = save_model(folder / "base", kind, **EXPERTS | KINDS.get(kind, {}) | settings)
    path = write_chats(folder / "chats.jsonl")
    given = f"task=hf_lm task.model={base} task.path={path} task.val_path={path} batch.size={len(CHATS)} optim=sgd"
    given += (
        f" optim.lr=0.1 schedule=constant backward.clip_norm=null trainer.steps=1 output_dir={folder}/run"
    )
    return on(group, *given.split(), *words.split())


@pytest.mark.parametrize(
    ("kind", "count", "words"),
    [
        ("mixtral", 2, "batch.mbs=2 zero.stage=3 backward=retain_graph"),
        pytest.param("qwen3_moe", 3, "batch.mbs=1 backward=recompute", marks=pytest.mark.slow),
        *in_full(("mixtral", 1, ""), ("granitemoe", 2, "zero.stage=2"), ("gpt_oss", 2, "batch.gas=2")),
        *in_full(("jamba", 2, "batch.gas=2")),
    ],
)
def test_the_step_is_that_of_one_padded_batch(ranks, tmp_path, kind, count, words):
    assert "balancing loss of weight 0.5" in train(ranks(count), tmp_path, kind, words).ok().output
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    rows = [
        token_ids(torch.tensor(each[:-1])) for each in samples_of(tmp_path / "base", tmp_path / "chats.jsonl")
    ]
    inputs, mask = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
    router = model(inputs, attention_mask=mask, output_router_logits=True, use_cache=False).aux_loss
    (loss := chatml_loss(model) + 0.5 * router).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    [line] = metrics(tmp_path / "run")
    assert (line["train/loss/router"], line["train/loss"]) == pytest.approx(
        (router.item(), loss.item()), rel=1e-5
    )
    assert line["val/loss"] == pytest.approx(chatml_loss(model).item(), rel=1e-4)
    on(ranks(1), "export", tmp_path / "run", tmp_path / "out").ok()
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_frozen_routers_get_none_unless_it_is_asked_for(ranks, tmp_path):
    lora = "task.lora.rank=2 task.lora.targets=[q_proj]"
    for name, words in (("default", lora), ("asked", f"{lora} task.router_loss=0.1")):
        train(ranks(1), tmp_path / name, "mixtral", words).ok()
        assert ("train/loss/router" in metrics(tmp_path / name / "run")[0]) == (name == "asked")
    assert "has no routers" in train(ranks(1), tmp_path / "dense", "llama", "task.router_loss=0.1").output
