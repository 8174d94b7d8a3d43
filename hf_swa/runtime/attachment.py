"""The state that `patch` leaves on a base model."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from transformers import LlamaModel

from ..kernels.spec import AttentionSpec
from ..models.families import Family, attention_softcap
from ..models.rotary import EXACT_FROM, Rotary, frequencies_name
from ..spec.pattern import Layers, Pattern

ATTRIBUTE = "_hf_swa"
# Transformers renamed these between the releases that we support.
CHECKPOINTING_NAMES = ("activation_checkpointing", "gradient_checkpointing")
CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(name for name in CACHE_NAMES if name in inspect.signature(LlamaModel.forward).parameters)


class ModelAttention(NamedTuple):
    """What a plan needs to know of the model."""

    specs: tuple[AttentionSpec, ...]  # of each layer
    texts: tuple[str, ...]  # the same, for the operator
    frequencies: dict[str | None, Tensor]  # by the specs' names for them
    backend: str

    def rotary(self, spec: AttentionSpec) -> Rotary | None:
        return None if spec.frequencies is None else Rotary(self.frequencies[spec.frequencies], spec.exact_from)


@dataclass
class Attachment:
    pattern: Pattern
    layers: Layers
    specs: tuple[AttentionSpec, ...]
    family: Family
    origin: dict[str, Any] | None  # where the weights were loaded from
    is_endless: bool
    context: int  # the trained length, or the learned position table's
    backend: str = "auto"
    has_warned: bool = False  # that full heads have passed the trained length

    def __post_init__(self) -> None:
        self.texts = tuple(spec.to_json() for spec in self.specs)
        self.rotaries = tuple(spec.frequencies for spec in self.specs)
        self.frequencies = tuple(filter(None, set(self.rotaries)))
        self.has_full_heads = has_full_heads(self.layers)
        self.softmax_layers = sum(map(bool, self.layers))
        self.is_recurrent = not all(self.layers)  # some layers have linear attention

    def attention(self, base: Any) -> ModelAttention:
        """With the frequencies that the model holds now: a cast rounds them."""
        rotary = getattr(base, self.family.rotary) if self.family.rotary else None
        frequencies: Any = {name: getattr(rotary, name) for name in self.frequencies}
        return ModelAttention(self.specs, self.texts, frequencies, self.backend)


def has_full_heads(layers: Layers) -> bool:
    return any(rule.window is None for groups in layers for rule, _ in groups)


def specs_of(base: Any, family: Family, layers: Layers, sinks: int) -> tuple[AttentionSpec, ...]:
    config, count = base.config, len(layers)
    names: list[str | None] = [None] * count
    exact_from = 0
    if family.rotary:
        module = getattr(base, family.rotary)
        kinds = getattr(config, "layer_types", None) or names
        used = config.no_rope_layers if config.model_type == "smollm3" else [True] * count  # 0 marks no rotary
        names = [
            frequencies_name(module, kind) if rotates else None for kind, rotates in zip(kinds, used, strict=False)
        ]
        exact_from = getattr(module, EXACT_FROM)
    shared = exact_from, attention_softcap(config), family.encoder
    return tuple(AttentionSpec(groups, sinks, name, *shared) for groups, name in zip(layers, names, strict=False))


def attachment_of(base: Any) -> Attachment | None:
    return getattr(base, ATTRIBUTE, None)
