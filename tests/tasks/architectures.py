"""A tiny random model of any causal architecture, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 2
# By a setting's whole name. The first match counts, and only where the default is a number.
SIZES = {
    r"(num|n)_\w*(layers?|blocks)|depth|(de|en)coder_layers": LAYERS,
    r"(\w+_)?vocab_size\w*": 272,
    r"hidden_size|d_model|n_embd|n_embed|embed_dim|emb_dim|embedding_(size|dim)|\w+_embedding_size": 32,
    r"(out|attention)_hidden_size|word_embed_proj_dim|lru_width|dim_model|projection_dim|output_channels": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_inner|n_inner|dff|d_ff|dim_ff|feed_forward_size": 48,
    r"qk_head_dim": 16,
    r"\w*(head_dim|head_size|d_head|dim_head)|kv_channels|rotary_dim": 8,
    r"mamba_(n|num)_heads": 8,
    r"\w*(n|num|attention|value|kv|key|query)_heads?|num_query_groups": 4,
    r"\w*(_rank|_per_layer_input|state_size|d_state|chunk_size)|sliding_window|index_topk": 8,
    r"mamba_d_ssm": 64,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|num_selected_experts": 2,
    r"\w*(num|routed|local)_experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|(pad|bos|eos|sep|cls|decoder_start)_token_id": 0,
    r"\w*dropout\w*|\w*pdrop|\w*layerdrop|\w*jitter\w*": 0.0,
    r"initializer_range|init_std": 0.2,
}
SIZES = {r"num_kv_shared_layers|num_nextn_predict_layers": 0, r"num_dense_layers": 1} | SIZES
OWN = {}


def _shrunk(config, own):
    values, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(
            part := getattr(config, name, None) if name in config.sub_configs else None,
            transformers.PreTrainedConfig,
        ):
            values[name] = _shrunk(part, own if name == "text_config" else {}) | {
                "model_type": part.model_type
            }
        elif isinstance(value, list) and len(value) == layers:
            other = next((each for each in value if each != value[0]), value[0])
            values[name] = [value[0], other] if size is None else [size] * LAYERS
        elif size is not None and (type(value) in (int, float) or name.endswith("token_id")):
            values[name] = size
        elif name == "is_decoder":
            values[name] = True
    return values | ({} if "text_config" in values else own)


def build(kind):
    """As it is published: with its towers, where the causal class is only its text part."""
    default = transformers.AutoConfig.for_model(kind)
    settings = _shrunk(
        default,
        {
            key: value
            for key, value in OWN.get(kind, {}).items()
            if "_config" not in key or key not in default.sub_configs
        },
    )
    for key in default.sub_configs.keys() & OWN.get(kind, {}).keys():
        settings[key] = settings.get(key, {}) | OWN[kind][key]
    config = type(default)(**settings)
    published = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not isinstance(config, published.config_class):
        published = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    with torch.device("meta"):
        assert published._from_config(config).num_parameters() < 3e7, "It is still large."
    torch.manual_seed(0)
    return published._from_config(config, dtype=torch.float32)
