"""The state that `patch` leaves on a base model."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import LlamaModel

from .attention.plan import Setting
from .families import Family
from .pattern import Layers, Pattern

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
    backend: str = "auto"

    def setting(self, base: Any, layers: Layers | None = None) -> Setting:
        inv_freq = getattr(base, self.family.rotary).inv_freq if self.family.rotary else None
        return Setting(layers or self.layers, inv_freq, self.backend)


def attachment_of(base: Any) -> Attachment | None:
    return vars(base).get(ATTRIBUTE)
