"""A tiny random model of any architecture, with every kind of layer that its default config has."""

import copy
import dataclasses
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModel

from hf_swa.models.parts import auto_class, is_encoder

LAYERS, VOCABULARY, NATIVE_WINDOW = 4, 128, 9
_SIZES = {
    1: "n_group topk_group n_shared_experts num_shared_experts mamba_n_groups n_groups first_k_dense_replace "
    "num_dense_layers bos_token_id depth",
    2: "num_key_value_heads num_experts_per_tok top_k_experts moe_topk moe_k linear_num_key_heads zero_expert_num "
    "eos_token_id num_global_key_value_heads swa_num_key_value_heads",
    4: "num_attention_heads num_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads",
    8: "qk_rope_head_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size "
    "hidden_size_per_layer_input laurel_rank",
    16: "head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_head mamba_head_dim swa_head_dim",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dff "
    "ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size ffn_dim "
    "prefix_dense_intermediate_size",
    64: "hidden_size embedding_size out_hidden_size embed_dim",
    VOCABULARY: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
    NATIVE_WINDOW: "sliding_window",
    0: "pad_token_id num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()} | {"num_hidden_layers": LAYERS}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_SHARED = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
_GEMMA_4 = _SHARED | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
# Where the defaults build no model, or leave out what the published ones have.
SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "youtu": {"pad_token_id": None},  # or loading sets that token's embedding to zero
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"d_model": 64, "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "emu3": {"vocabulary_map": {"<image>": 127}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 8, "embed_dim": 4},
    "phi4_multimodal_audio": {"num_blocks": 1}
    | dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 64),
    "roc_bert": dict.fromkeys(("pronunciation_vocab_size", "shape_vocab_size"), 8),
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gemma3n_text": _SHARED | {"activation_sparsity_pattern": [0.5] * 6, "intermediate_size": 32},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), _MROPE),
}


def _settings(kind: Any, is_tower: bool = False) -> dict[str, Any]:
    default = kind()
    names = {field.name for field in dataclasses.fields(default)}
    sizes = SIZES | ({"num_hidden_layers": 1, "num_key_value_heads": 4} if is_tower else {})
    sizes = {kind.attribute_map.get(name, name): size for name, size in sizes.items()} | sizes
    settings: dict[str, Any] = {name: size for name, size in sizes.items() if name in names}
    if "kv_lora_rank" in names:
        settings = {name: size for name, size in settings.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    if vars(default).get("sliding_window") is None:
        settings.pop("sliding_window", None)
    for name, value in vars(default).items():
        if name in kind.sub_configs and value is not None:
            settings[name] = _settings(type(value), name != "text_config") | {"model_type": value.model_type}
        elif name in names and isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", 0):
            kinds = [size for size in dict.fromkeys(value)] if name not in SIZES else [SIZES[name]]  # noqa: C416
            settings[name] = (kinds * LAYERS)[: sizes["num_hidden_layers"]]
    return settings | SETTINGS.get(kind.model_type, {})


def miniature_config(name: str, **settings: Any) -> Any:
    return CONFIG_MAPPING[name](**copy.deepcopy(_settings(CONFIG_MAPPING[name]) | settings))


def miniature(name: str, **settings: Any) -> Any:
    """Every weight is random and large, norms and gates too, so that a wrong key changes the output visibly."""
    config = miniature_config(name, **settings)
    torch.manual_seed(0)
    model = (AutoModel if is_encoder(config) else auto_class(config)).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.15)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model
