"""How long a text a model takes, from its config. This holds for models that cannot be patched too."""

from typing import Any


def rope_scaling(config: Any) -> dict[str, Any] | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # some models have one for each kind of layer
    return None if rope.get("rope_type", "default") == "default" else dict(rope)


def contexts(config: Any) -> tuple[int | None, int | None]:
    """The length that the config advertises with its RoPE scaling, and the one that the model had before that."""
    text, scaling = config.get_text_config(), rope_scaling(config) or {}
    stated = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "seq_length"))
    if (advertised := next((length for length in stated if length and length > 0), None)) is None:
        return None, None
    original = scaling.get("original_max_position_embeddings")
    if scaling.get("rope_type") == "yarn":  # which users switch on without raising max_position_embeddings
        original = original or advertised
        return max(advertised, int(original * (scaling.get("factor") or 1))), original
    if original:
        return advertised, original
    return advertised, int(advertised / (scaling["factor"] if scaling.get("rope_type") == "linear" else 1))


def context_of(config: Any) -> int:
    """The most tokens that the model takes."""
    return contexts(config)[0] or 2**31
