"""Each private name against what the library's public API does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hydraspeed.private import transformers as private
from tests.tasks.tiny_models import SHAPE, tokenizer

TOKENS = torch.arange(6)[None]


def made(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    ).eval()


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A model whose files have other names, and each expert apart. From 10 on, their order is not that of text."""
    model, folder = made("mixtral", num_local_experts=12), tmp_path_factory.mktemp("experts")
    model.save_pretrained(folder)
    return model, load_file(folder / "model.safetensors")


def test_the_loading_rules_make_a_weight_of_its_files_tensors_and_back(experts):
    model, stored = experts
    rules, weights = private.LoadingRules(model), model.state_dict()
    routes = {key: rules.route(key, weights) for key in sorted(stored, key=rules.order)}
    assert {route.name for route in routes.values()} == weights.keys() != stored.keys()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    parts = [(key, route, stored[key]) for key, route in routes.items() if route.name == name]
    converter = rules.converter_of(parts[0][1].pattern)
    torch.testing.assert_close(rules.convert(converter, parts), {name: weights[name]})
    back = rules.convert_back(converter, name, [(name, weights[name])])
    torch.testing.assert_close(back, {route.renamed: tensor for _, route, tensor in parts})


def test_a_name_that_a_rule_would_rename_has_a_key_that_loads_as_it():
    with torch.device("meta"):
        model = made("axk1")
    rules, weights = private.LoadingRules(model), model.state_dict()
    assert [name for name in weights if rules.route(name, {}).renamed != name]
    assert [rules.route(rules.before_renaming(name), {}).renamed for name in weights] == list(weights)


def test_the_saved_form_is_what_save_pretrained_writes(experts):
    model, stored = experts
    torch.testing.assert_close(private.in_saved_form(model, model.state_dict()), stored)


def test_pickled_weights_are_read(tmp_path):
    torch.save(weights := {"weight": torch.randn(3)}, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(private.read_pickled_weights(tmp_path / "pytorch_model.bin"), weights)


def test_a_model_is_made_in_its_configs_type():
    config = transformers.LlamaConfig(**SHAPE, dtype="bfloat16")
    assert private.from_config(transformers.LlamaForCausalLM, config).dtype == torch.bfloat16


def test_one_module_gets_first_weights_by_the_models_rules():
    model, layer = made("llama", initializer_range=0.9), torch.nn.Linear(100, 100)
    private.init_weights(model, layer)
    assert layer.weight.std().item() == pytest.approx(0.9, rel=0.1)


def test_only_from_pretrained_leaves_its_mark(tmp_path):
    (model := made("llama")).save_pretrained(tmp_path)
    assert not private.came_from_pretrained(model)
    assert private.came_from_pretrained(type(model).from_pretrained(tmp_path))


def test_the_attention_that_is_set_gets_the_window_and_notices_another_pattern():
    from transformers.masking_utils import create_causal_mask

    model, windows = made("mistral", sliding_window=3), []
    assert private.attention_of(model) == "sdpa"
    transformers.AttentionInterface.register("probe", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register(
        "probe", lambda **options: windows.append(private.window_of_mask(options))
    )
    private.set_attention(model, "probe")
    model(TOKENS, use_cache=False)
    assert windows == [3] and private.attention_of(model) == "probe"
    with pytest.raises(NotImplementedError):
        create_causal_mask(model.config, torch.zeros(1, 6, 16), None, None, or_mask_function=lambda *_: True)


def test_a_tokenizer_with_an_encoding_of_its_own_is_told_apart():
    assert private.encodes_by_its_backend_alone(tokenizer())
    assert not private.encodes_by_its_backend_alone(transformers.ByT5Tokenizer())
    assert not private.encodes_by_its_backend_alone(object.__new__(transformers.LukeTokenizer))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_layers_to_quantize_are_those_of_from_pretrained(tmp_path, kind):
    (model := made(kind)).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    quantized = {name for name, each in loaded.named_modules() if type(each).__name__ == "Linear4bit"}
    assert private.layers_to_quantize(model).keys() == quantized != set()
