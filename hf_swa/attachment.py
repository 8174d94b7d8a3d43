"""The state that `patch` leaves on a base model."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import LlamaModel

from .attention.plan import Setting
from .families import Family, attention_softcap
from .pattern import Layers, Pattern
from .rotary import EXACT_FROM, Rotary, frequencies_of

ATTRIBUTE = "_hf_swa"
# Transformers renamed these between the releases that we support.
CHECKPOINTING_NAMES = ("activation_checkpointing", "gradient_checkpointing")
CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(name for name in CACHE_NAMES if name in inspect.signature(LlamaModel.forward).parameters)


@dataclass
class Attachment:
    pattern: Pattern
    layers: Layers
    family: Family
    origin: dict[str, str] | None  # the Hub repository and commit that the weights were loaded from
    is_endless: bool
    backend: str = "auto"
    has_warned: bool = False  # that full heads have passed the trained length

    @property
    def has_full_heads(self) -> bool:
        return any(rule.window is None for groups in self.layers for rule, _ in groups)

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers have linear attention."""
        return not all(self.layers)

    def setting(self, base: Any, layers: Layers | None = None) -> Setting:
        config = base.config
        rotaries: list[Rotary | None] = [None] * len(self.layers)
        if self.family.rotary:
            module = getattr(base, self.family.rotary)
            kinds = [None] * len(rotaries) if hasattr(module, "inv_freq") else config.layer_types
            by_kind = {kind: Rotary(frequencies_of(module, kind), vars(module)[EXACT_FROM]) for kind in set(kinds)}
            used = config.no_rope_layers if config.model_type == "smollm3" else [True] * len(kinds)  # 0 marks no rotary
            rotaries = [by_kind[kind] if rotates else None for kind, rotates in zip(kinds, used, strict=False)]
        return Setting(layers or self.layers, tuple(rotaries), self.backend, attention_softcap(config))


def attachment_of(base: Any) -> Attachment | None:
    return vars(base).get(ATTRIBUTE)
