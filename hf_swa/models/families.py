"""What differs between model families. A new family is one row here and one fixture in the tests."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError, UnsupportedError
from ..spec.pattern import NO_SOFTMAX, Pattern
from .context import context_of, contexts, rope_scaling  # noqa: F401


@dataclass(frozen=True)
class Family:
    rotary: str | None = "rotary_emb"  # the base model's rotary module; None for a learned position table
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    transposed_weights: bool = False  # its projections are Conv1D, not Linear
    native_window: bool = False  # whether the model obeys config.sliding_window ...
    layer_types: bool = False  # ... and if so, only in the layers that config.layer_types marks
    encoder: bool = False
    counts_from_pad: bool = False  # its first position is pad_token_id + 1

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1 if self.counts_from_pad else 0


_BY_LAYER = Family(native_window=True, layer_types=True)
_BERT = ("query", "key", "value")
FAMILIES = {
    "bert": Family(rotary=None, lora_targets=_BERT, encoder=True),
    "gemma": Family(),
    "gemma2": _BY_LAYER,
    "gemma3_text": _BY_LAYER,
    "gpt2": Family(rotary=None, lora_targets=("attn.c_attn", "attn.c_proj"), transposed_weights=True),
    "gpt_neox": Family(lora_targets=("query_key_value", "attention.dense")),
    "granite": Family(),
    "llama": Family(),
    "ministral": _BY_LAYER,
    "mistral": Family(native_window=True),
    "mixtral": Family(native_window=True),
    "olmo2": Family(),
    "phi3": Family(lora_targets=("qkv_proj", "o_proj"), native_window=True),
    "qwen2": _BY_LAYER,
    "qwen2_moe": _BY_LAYER,
    "qwen3": _BY_LAYER,
    "qwen3_5_moe_text": Family(layer_types=True),
    "qwen3_5_text": Family(layer_types=True),
    "qwen3_moe": Family(native_window=True),
    "qwen3_next": Family(layer_types=True),
    "roberta": Family(rotary=None, lora_targets=_BERT, encoder=True, counts_from_pad=True),
    "smollm3": _BY_LAYER,
    "xlm-roberta": Family(rotary=None, lora_targets=_BERT, encoder=True, counts_from_pad=True),
}
GEMMA_3_KEYS = {"^language_model.": ""}  # from the weights of a Gemma 3 that reads images to its text model's
# How to load the text model of a checkpoint that also reads images.
TEXT_MODELS = {
    "gemma3": f"Gemma3ForCausalLM.from_pretrained(name, key_mapping={GEMMA_3_KEYS})",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "AutoModelForCausalLM.from_pretrained(name)"),
}


def is_encoder(config: Any) -> bool:
    return config.model_type in FAMILIES and FAMILIES[config.model_type].encoder and not config.is_decoder


def family_of(config: Any) -> Family:
    """The family's row, or an error that names what hf_swa does not compute."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    changing = " and ".join(kind for kind in ("dynamic", "longrope") if kind in kinds)
    encoder = config.model_type in FAMILIES and FAMILIES[config.model_type].encoder
    features = {
        "ALiBi": config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False),
        "sparse attention chosen by an indexer": "indexed_attention" in (getattr(config, "layer_types", None) or ()),
        "an encoder as a decoder (is_decoder=True)": encoder and config.is_decoder,
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention (is_causal=False)": getattr(config, "is_causal", True) is False and not encoder,
        "bidirectional attention": getattr(config, "use_bidirectional_attention", False),
        f"{changing} RoPE scaling, whose frequencies change with length": changing,
    }
    for feature, used in features.items():
        if used:
            raise UnsupportedError(f"this {config.model_type} model uses {feature}, which hf_swa does not compute")
    if config.model_type not in FAMILIES:
        call = TEXT_MODELS.get(config.model_type)
        advice = f"load its text model alone with {call}" if call else f"it supports {', '.join(FAMILIES)}"
        raise UnsupportedError(f"hf_swa does not support the {config.model_type!r} architecture; {advice}")
    return FAMILIES[config.model_type]


def native_windows(config: Any) -> list[int | None]:
    """The window that each layer has before patching."""
    family = family_of(config)
    window = config.sliding_window if family.native_window else None
    if family.layer_types:
        return [{"sliding_attention": window, "linear_attention": NO_SOFTMAX}.get(kind) for kind in config.layer_types]
    return [window] * config.num_hidden_layers


def has_rotary(config: Any) -> bool:
    return config.model_type in FAMILIES and FAMILIES[config.model_type].rotary is not None


def is_endless(config: Any, pattern: Pattern) -> bool:
    """Whether a text may run on without end: no head sees all of it, and positions do not run out."""
    layers = pattern.resolve(native_windows(config), kv_heads(config))
    table = config.max_position_embeddings
    has_room = pattern.window + pattern.sinks < table and pattern.sinks < table // 2 and not is_encoder(config)
    return all(rule.window for groups in layers for rule, _ in groups) and (has_rotary(config) or has_room)


def softmax_layers(config: Any) -> int:
    return sum(window != NO_SOFTMAX for window in native_windows(config))


def attention_softcap(config: Any) -> float | None:
    """Gemma 3's config has the field too, and its attention ignores it."""
    return config.attn_logit_softcapping if config.model_type == "gemma2" else None


def logits_of(model: Any) -> Callable[[Tensor], Tensor]:
    """From the last hidden states to the logits."""
    head, config = model.get_output_embeddings(), model.config
    if config.model_type in ("gemma2", "gemma3_text") and (cap := config.final_logit_softcapping):
        return lambda hidden: (head(hidden) / cap).tanh() * cap
    if config.model_type == "granite":
        return lambda hidden: head(hidden) / config.logits_scaling
    return head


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
