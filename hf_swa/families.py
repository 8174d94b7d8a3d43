"""What differs between model families. A new family is one row here and one fixture in the tests."""

import gc
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .errors import InputError, UnsupportedError
from .pattern import Pattern


@dataclass(frozen=True)
class Family:
    rotary: str | None = "rotary_emb"  # the base model's rotary module; None for a learned position table
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    transposed_weights: bool = False  # its projections are Conv1D, not Linear
    native_window: bool = False  # whether the model obeys config.sliding_window ...
    layer_types: bool = False  # ... and if so, only in the layers that config.layer_types marks


FAMILIES = {
    "gpt2": Family(rotary=None, lora_targets=("attn.c_attn", "attn.c_proj"), transposed_weights=True),
    "llama": Family(),
    "ministral": Family(native_window=True, layer_types=True),
    "mistral": Family(native_window=True),
    "mixtral": Family(native_window=True),
    "qwen2": Family(native_window=True, layer_types=True),
    "qwen2_moe": Family(native_window=True, layer_types=True),
    "qwen3": Family(native_window=True, layer_types=True),
    "qwen3_moe": Family(native_window=True),
}
ENCODERS = ("bert", "roberta")


def family_of(config: Any) -> Family:
    """The family's row, or an error that names what hf_swa does not compute."""
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    features = {
        "ALiBi": config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False),
        "attention soft-capping": getattr(config, "attn_logit_softcapping", None),
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention (is_causal=False)": getattr(config, "is_causal", True) is False,
        f"{rope_type} RoPE scaling, whose frequencies change with length": rope_type in ("dynamic", "longrope"),
    }
    for feature, used in features.items():
        if used:
            raise UnsupportedError(f"this {config.model_type} model uses {feature}, which hf_swa does not compute")
    if config.model_type not in FAMILIES:
        raise UnsupportedError(
            f"hf_swa does not support the {config.model_type!r} architecture; it supports {', '.join(FAMILIES)}"
        )
    return FAMILIES[config.model_type]


def native_windows(config: Any) -> list[int | None]:
    """The window that each layer has before patching."""
    family = family_of(config)
    window = config.sliding_window if family.native_window else None
    if family.layer_types:
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window] * config.num_hidden_layers


def has_rotary(config: Any) -> bool:
    return config.model_type in FAMILIES and FAMILIES[config.model_type].rotary is not None


def is_endless(config: Any, pattern: Pattern) -> bool:
    """Whether a text may run on without end: no head sees all of it, and positions do not run out."""
    layers = pattern.resolve(native_windows(config), kv_heads(config))
    return all(rule.window for groups in layers for rule, _ in groups) and has_rotary(config)


def rope_scaling(config: Any) -> dict[str, Any] | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # some models have one for each kind of layer
    return None if rope.get("rope_type", "default") == "default" else dict(rope)


def contexts(config: Any) -> tuple[int | None, int | None]:
    """The length that the config advertises, and the one that the model had before any RoPE scaling."""
    text, scaling = config.get_text_config(), rope_scaling(config) or {}
    stated = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "seq_length"))
    if (advertised := next((length for length in stated if length and length > 0), None)) is None:
        return None, None
    if original := scaling.get("original_max_position_embeddings"):
        return advertised, original
    return advertised, int(advertised / (scaling["factor"] if scaling.get("rope_type") == "linear" else 1))


def context_of(config: Any) -> int:
    """The most tokens that the model takes."""
    return contexts(config)[0] or 2**31


def kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def transformers_models(model: Any) -> list[Any]:
    """The Transformers models inside any wrappers (PEFT, DDP, compile): the outermost first, the base model last."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not found:
        raise InputError(f"expected a Transformers model, got {type(model).__name__}")
    return found


def parents(module: nn.Module) -> list[Any]:
    """The modules that hold this one. PyTorch keeps no link upwards, so this asks the garbage collector; it is slow."""
    modules = (item for item in gc.get_objects() if issubclass(type(item), nn.Module))
    return [parent for parent in modules if any(child is module for child in vars(parent).get("_modules", {}).values())]
