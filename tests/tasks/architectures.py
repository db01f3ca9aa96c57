"""A tiny random model of any causal architecture, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 2
# By a setting's whole name. The first match counts, and only where the default is a number.
SIZES = {
    r"num_kv_shared_layers|num_nextn_predict_layers|(pad|bos|eos|sep|cls|decoder_start)_token_id": 0,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|indexer_kv_heads": 1,
    r"(num|n)_\w*(layers?|blocks)|depth|(de|en)coder_layers": LAYERS,
    r"(\w+_)?vocab_size\w*|\w+_group_vocab": 272,
    r"hidden_size(_global)?|d_model|n_embd|n_embed|embed_dim|emb_dim|embedding_(size|dim)|\w+_embedding_size": 32,
    r"(out|attention)_hidden_size|word_embed_proj_dim|lru_width|dim_model|projection_dim|output_channels": 32,
    r"adapter_(in_dim|out_dim|input_size|output_size)": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_inner|n_inner|dff|d_ff|dim_ff": 48,
    r"qk_head_dim|feed_forward_size": 16,
    r"\w*(head_dim|head_size|d_head|dim_head)|kv_channels|rotary_dim": 8,
    r"mamba_(n|num)_heads": 8,
    # With few heads, many of an indexer's scores are 0, and top-k breaks such ties by the row's length.
    r"index(er)?_n_heads": 32,
    r"\w*(n|num|attention|value|kv|key|query)_heads?(_per_layer)?|num_query_groups": 4,
    r"\w*(_rank|_per_layer_input|state_size|d_state|chunk_size)|sliding_window|index_topk": 8,
    r"mamba_d_ssm": 64,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|num_selected_experts": 2,
    r"\w*(num|routed|local)_experts|zero_expert_num": 4,
    r"\w*dropout\w*|\w*pdrop|\w*layerdrop|\w*jitter\w*": 0.0,
    r"initializer_range|init_std": 0.2,
}
_ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXED = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_INDEXED |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_HYBRID = {"attention_hidden_size": 64, "attention_head_dim": 16, "num_hidden_layers": 3}
_HYBRID |= {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
# What the rules above cannot find. For a model with towers, these are its text part's.
OWN = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _ROUTED,
    "dory": {"n_input_layers": 2, "num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3},
    "dots1": _ROUTED,
    "dots3_note": {"per_layer_config": {}, "head_dim": 16},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "laguna": {"num_attention_heads_per_layer": [4, 4], "num_key_value_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": _INDEXED,
    "qwen4_exp_text": _INDEXED,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 1},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"mamba_headdim": 8, "hybrid_layer_ids": [1, 2], "kv_channels": 16},
    "zaya": {"num_experts_per_tok": 1},
}
_CODER = {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8, "hidden_size": 32}
WHOLE = {"emu3": {"vocabulary_map": {"<image>": 270, "<|extra_200|>": 271}, "vq_config": _CODER}}


def _shrunk(config, own):
    values, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in config.sub_configs and isinstance(
            part := getattr(config, name), transformers.PreTrainedConfig
        ):
            values[name] = _shrunk(part, own if name == "text_config" else {})
            values[name]["model_type"] = part.model_type
        elif isinstance(value, list) and len(value) == layers:
            other = next((each for each in value if each != value[0]), value[0])
            values[name] = [value[0], other] if size is None else [size] * LAYERS
        elif (
            size is not None and value != size and (type(value) in (int, float) or name.endswith("token_id"))
        ):
            values[name] = size
        elif name == "is_decoder":
            values[name] = True
    return values | ({} if "text_config" in values else own)


def build(kind, **changes):
    """As it is published: with its towers, where the causal class is only its text part."""
    default = transformers.AutoConfig.for_model(kind)
    config = type(default)(**_shrunk(default, OWN.get(kind, {}) | changes) | WHOLE.get(kind, {}))
    published = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if "text_config" in config.sub_configs and not isinstance(config, published.config_class):
        published = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    with torch.device("meta"):
        assert published._from_config(config).num_parameters() < 3e7, "It is still large."
    torch.manual_seed(0)
    return published._from_config(config, dtype=torch.float32)
