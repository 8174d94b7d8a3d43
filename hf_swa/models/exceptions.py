"""What inspection cannot find out. This is the only place that knows a `model_type`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .spec import ModelSpec


@dataclass(frozen=True)
class Row:
    refused: str | None = None
    lora_targets: tuple[str, ...] | None = None
    describe: Callable[[Any], ModelSpec] | None = None
    key_mapping: Mapping[str, str] | None = None  # from the weight names that some stored checkpoints have
    drops_cache: bool = False  # `generate` starts again at the original length, whether or not it has longrope


_ALIBI, _PHI = Row(refused="ALiBi"), Row(drops_cache=True)
_ROWS = {
    "bloom": _ALIBI,
    "mpt": _ALIBI,
    "ergo": Row(refused="rotary angles in float64"),  # which differ from ours only far into a text
    "gemma3_text": Row(key_mapping={"^language_model.": ""}),
    "phi3": _PHI,
    "phi4_multimodal": _PHI,
    "phimoe": _PHI,
}


def row_of(config: Any) -> Row:
    return _ROWS.get(config.model_type) or _ROWS.get(config.get_text_config().model_type) or Row()


def register_model(
    model_type: str,
    *,
    refused: str | None = None,
    lora_targets: Iterable[str] | None = None,
    describe: Callable[[Any], ModelSpec] | None = None,
) -> None:
    """Say what inspection gets wrong about an architecture. This replaces what was said before.

    Args:
        model_type: As in the model's config.
        refused: A feature for which the model must be refused.
        lora_targets: The modules that training adapts by default.
        describe: Makes the `ModelSpec` from a config, in place of inspection. Nothing checks what it returns.
    """
    targets = None if lora_targets is None else tuple([lora_targets] if isinstance(lora_targets, str) else lora_targets)
    own = _ROWS.get(model_type, Row())
    _ROWS[model_type] = Row(refused, targets, describe, own.key_mapping, own.drops_cache)
