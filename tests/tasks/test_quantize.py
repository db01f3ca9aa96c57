"""QLoRA against peft on the base that transformers and bitsandbytes make."""

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.quantize import Linear4bit
from hydraspeed.tasks.hf_lm import FineTuning
from tests.commands import here, metrics, on
from tests.covering import in_full
from tests.tasks.tiny_models import chatml_loss, save_model, write_chats

WIDE = {"hidden_size": 64, "intermediate_size": 128}
KINDS = {"llama": WIDE, "qwen2": {}, "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}}
QLORA = {"lora": {"rank": 2}, "quantize": "nf4"}


def in_4_bits(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )


@given(st.integers(2, 9), st.sampled_from([2, 6, 64, 70, 192]), st.booleans())
def test_a_layer_is_a_linear_one_with_each_weight_near_its_own(rows, columns, bias):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(columns, rows, bias), torch.randn(3, columns, requires_grad=True)
    layer = Linear4bit(plain)
    layer.packed = torch.nn.Parameter(layer.pack(plain.weight.detach), requires_grad=False)
    # NF4's widest gap is 0.304 of a block's largest value.
    assert (layer.weight - plain.weight).abs().max() <= 0.153 * plain.weight.abs().max()
    outputs = layer(inputs), torch.nn.functional.linear(inputs, layer.weight, plain.bias)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in outputs))


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_that_of_transformers_4_bit_model(tmp_path, kind):
    folder = save_model(tmp_path / "model", kind, **KINDS[kind])
    task = FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), val_fraction=0, **QLORA)
    model, batch = task.build_model(), task.collate(list(task.build_dataset("train")))
    found = task.losses(model, batch)["lm"] / task.counts(batch)["lm"]
    torch.testing.assert_close(found, chatml_loss(in_4_bits(folder).train()))
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert abs(found - chatml_loss(plain)) > 1e-3


def test_no_linear_layer_is_read_before_it_is_placed_or_takes_more_than_its_bytes(tmp_path):
    folder = save_model(tmp_path / "model", **WIDE)
    model = FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), **QLORA).build_deferred_model()
    layers = [each for each in model.modules() if isinstance(each, Linear4bit)]
    assert len(layers) == 14
    for each in layers:
        assert each.packed.is_meta
        assert (
            sum(part.nbytes for part in each.state_dict().values())
            <= 0.6 * each.in_features * each.out_features
        )


@pytest.mark.parametrize("stage", [2, *in_full(0, 1, 3)])
def test_the_adapter_and_the_merged_model_have_the_runs_loss(ranks, tmp_path, stage):
    folder, chats, run = (
        save_model(tmp_path / "model", **WIDE),
        write_chats(tmp_path / "a.jsonl"),
        tmp_path / "run",
    )
    words = [
        "task=hf_lm",
        f"task.model={folder}",
        f"task.path={chats}",
        f"task.val_path={chats}",
        "batch.size=4",
    ]
    words += [
        "task.lora.rank=2",
        "task.quantize=nf4",
        f"zero.stage={stage}",
        "optim.lr=0.02",
        f"output_dir={run}",
    ]
    on(ranks(2), "train", *words, "trainer.steps=1").ok()
    output = on(ranks(2), "train", *words, "trainer.steps=3").ok().output
    assert "Resuming" in output and "in 14 linear layers" in output
    here("export", run, tmp_path / "adapter").ok()
    here("export", run, tmp_path / "merged", "--merge").ok()
    assert all("lora_" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    loss = metrics(run)[-1]["val/loss"]
    assert loss < chatml_loss(in_4_bits(folder).train()) - 0.05
    adapted = peft.PeftModel.from_pretrained(in_4_bits(folder), tmp_path / "adapter").train()
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert [chatml_loss(each).item() for each in (adapted, merged)] == pytest.approx([loss, loss], rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"quantize": "nf4"}, "needs adapters"), (QLORA | {"quantize": "int8"}, "must be nf4 or null")],
)
def test_what_cannot_be_quantized_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        FineTuning(**keys)


def test_a_base_that_would_be_whole_in_memory_is_refused(tmp_path):
    in_4_bits(folder := save_model(tmp_path / "model", **WIDE)).save_pretrained(folder)
    with pytest.raises(ConfigError, match="quantized already"):
        FineTuning(str(folder), str(write_chats(tmp_path / "a.jsonl")), **QLORA).build_deferred_model()
