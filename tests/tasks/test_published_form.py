"""An export has its base's form, with its other parts and files, and a config that is true of it."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.tensor_files import LazyTensor
from tests.tasks.test_lora import load
from tests.tasks.test_lora_targets import save
from tests.tasks.tiny_models import chatml_loss


def export_changed(base, out, merge=False, **options):
    """As if trained, without the trainer. Returns the loss that the export has to have."""
    task = FineTuning(str(base), str(base.parent / "chats.jsonl"), **options)
    model = task.build_model()
    for each in model.parameters():
        each.data += each.requires_grad * 0.1 * torch.randn_like(each)
    weights = {
        name: LazyTensor.of(each)
        for name, each in model.state_dict(keep_vars=True).items()
        if each.requires_grad or not isinstance(each, torch.nn.Parameter)
    }
    out.mkdir()
    task.export_lazily(weights, task.provenance(), out, merge)
    return pytest.approx(chatml_loss(model.eval()).item(), rel=1e-5)


def edit(base, settings=(), change=None):
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | dict(settings)))
    if change:
        save_file(change(load_file(base / "model.safetensors")), base / "model.safetensors", {"format": "pt"})


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_an_adapter_fits_the_published_class_and_its_text_part(tmp_path):
    base, out = save(tmp_path, "qwen3_5"), tmp_path / "out"
    expected = export_changed(base, out, lora={"rank": 2})
    for kind in (transformers.AutoModelForCausalLM, transformers.Qwen3_5ForConditionalGeneration):
        assert chatml_loss(peft.PeftModel.from_pretrained(kind.from_pretrained(base), out)).item() == expected
        assert chatml_loss(kind.from_pretrained(out)).item() == expected
    assert 258 in transformers.GenerationConfig.from_pretrained(out).eos_token_id


def test_unread_weights_and_the_models_other_files_are_kept(tmp_path):
    base, out = save(tmp_path, "llama"), tmp_path / "out"
    edit(base, {"own_setting": 3}, lambda tensors: tensors | {"mtp.weight": torch.ones(2)})
    for name in ("preprocessor_config.json", "LICENSE", "keys.json"):
        (base / name).write_text("{}")
    expected = export_changed(base, out)
    assert chatml_loss(exported := load(out)).item() == expected
    assert exported.config.own_setting == 3 and "mtp.weight" in load_file(out / "model.safetensors")
    assert {each.name for each in base.iterdir()} - {each.name for each in out.iterdir()} == {"keys.json"}


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_quantized_base_gives_a_plain_export(tmp_path, lora):
    def quantize(tensors):
        for name in [each for each in tensors if each.endswith("_proj.weight")]:
            tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], 1 / 256)
            tensors[name] = (tensors[name] * 256).to(torch.float8_e4m3fn)
        return tensors

    base, out = save(tmp_path, "qwen3"), tmp_path / "out"
    edit(base, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}, quantize)
    expected = export_changed(base, out, merge=bool(lora), lora=lora)
    assert chatml_loss(load(out)).item() == expected
    assert "quantization_config" not in (out / "config.json").read_text()
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize(("kind", "refused"), [("mixtral", False), ("qwen3_5", True)])
def test_without_the_bases_weights_only_a_whole_model_is_exported(tmp_path, kind, refused):
    base, out = save(tmp_path, kind), tmp_path / "out"
    model = FineTuning(str(base)).build_model()
    (base / "model.safetensors").unlink()
    out.mkdir()
    if refused:
        with pytest.raises(ConfigError, match="only its text part"):
            FineTuning(str(base)).export(model.state_dict(), out)
    else:
        FineTuning(str(base)).export(model.state_dict(), out)
        torch.testing.assert_close(load(out).state_dict(), model.state_dict())


@pytest.mark.parametrize("setting", [{"use_bidirectional_attention": True}, {"is_causal": False}])
def test_a_decoder_that_sees_later_tokens_is_refused(tmp_path, setting):
    edit(base := save(tmp_path, "gemma3_text"), setting)
    with pytest.raises(ConfigError, match="not causal"):
        FineTuning(str(base)).build_deferred_model()


@pytest.mark.parametrize("from_scratch", [False, True])
def test_an_infinite_setting_survives(tmp_path, from_scratch):
    edit(base := save(tmp_path, "mamba2"), {"time_step_limit": [0.0, float("inf")]})
    expected = export_changed(base, tmp_path / "out", from_scratch=from_scratch)
    assert chatml_loss(load(tmp_path / "out")).item() == expected


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_pickled_base_without_its_heads_prefix(tmp_path, lora):
    base, out = save(tmp_path, "gpt2"), tmp_path / "out"
    torch.save(load(base).transformer.state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    expected = export_changed(base, out, merge=bool(lora), lora=lora)
    assert chatml_loss(load(out)).item() == expected


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "gemma3", "qwen3_5", "falcon_h1", "gpt_neox"])
def test_a_model_from_scratch_loads_as_its_class(tmp_path, kind):
    expected = export_changed(save(tmp_path, kind), tmp_path / "out", from_scratch=True)
    assert chatml_loss(load(tmp_path / "out")).item() == expected
