"""Each private name against what the library's public API does."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hydraspeed.private import peft as private
from tests.tasks.tiny_models import SHAPE

EMBEDDINGS = "model.embed_tokens"


def adapted(model):
    config = peft.LoraConfig(
        target_modules=["q_proj"],
        target_parameters=["experts.down_proj"],
        trainable_token_indices={"embed_tokens": [1, 2]},
    )
    return peft.get_peft_model(copy.deepcopy(model), config)


@pytest.fixture
def base():
    config = transformers.MixtralConfig(**SHAPE | {"num_hidden_layers": 1}, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def test_each_weight_is_merged_as_peft_merges_the_model(base):
    model, weights = adapted(base), base.state_dict()
    for each in model.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each)
    found = list(private.adapted_weights(model.get_base_model()))
    assert {each.name: each.is_token_table for each in found} == {
        f"{EMBEDDINGS}.weight": True,
        "model.layers.0.self_attn.q_proj.weight": False,
        "model.layers.0.mlp.experts.down_proj": False,
    }
    merged = {each.name: each.merged(weights[each.name].clone()) for each in found}
    # This would add nothing to a layer that still counted as merged, and too much to one that had kept the sum.
    torch.testing.assert_close(weights | merged, dict(model.merge_and_unload().state_dict()))


def test_weights_have_the_names_of_the_base_or_of_the_adapters_file(base, tmp_path):
    (model := adapted(base)).save_pretrained(tmp_path, save_embedding_layers=False)
    weights = dict(model.get_base_model().named_parameters())
    frozen = {private.plain_name(name) for name, each in weights.items() if not each.requires_grad}
    trained = {private.saved_name(name) for name, each in weights.items() if each.requires_grad}
    assert frozen == base.state_dict().keys()
    assert trained == load_file(tmp_path / "adapter_model.safetensors").keys()


def test_the_first_factor_is_the_one_that_peft_draws(base):
    factors = list(private.lora_factors(adapted(base)))
    assert [is_first for _, is_first in factors] == [True, False] * 2
    assert all(bool(factor.weight.any()) == is_first for factor, is_first in factors)


def test_token_rows_start_as_those_given_where_the_table_had_no_values(base):
    table, rows = adapted(base.to("meta")).get_base_model().get_submodule(EMBEDDINGS), torch.randn(2, 16)
    private.start_token_rows(table, rows)
    [embeddings] = private.adapted_weights(table)
    torch.testing.assert_close(embeddings.merged(torch.zeros(259, 16))[1:3], rows)
    assert [each.shape for each in table.parameters() if each.requires_grad] == [rows.shape]
