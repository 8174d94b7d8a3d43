"""The state that `patch` leaves on a base model."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaModel

from ..kernels.spec import AttentionSpec
from ..models.rotary import Rotary
from ..models.spec import ModelSpec, RotarySpec
from ..spec.pattern import Layers, Pattern

ATTRIBUTE = "_hf_swa"
STOCK_ANGLES = 4096  # below this position the model's own angles are good to 0.0003 radians, and are kept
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
    sources: tuple[int | None, ...] = ()  # of each layer, if any uses another's keys and values

    def rotary(self, spec: AttentionSpec) -> Rotary | None:
        return None if spec.frequencies is None else spec.rotary(self.frequencies[spec.frequencies])


@dataclass
class Attachment:
    pattern: Pattern
    spec: ModelSpec
    origin: dict[str, Any] | None  # where the weights were loaded from
    backend: str = "auto"
    has_warned: bool = False  # that full heads have passed the trained length

    def __post_init__(self) -> None:
        """What each call needs is worked out here."""
        spec, pattern = self.spec, self.pattern
        self.layers = spec.resolve(pattern)
        self.stored = tuple(own if layer.stores else () for own, layer in zip(self.layers, spec.layers, strict=True))
        self.sources = tuple(spec.sources) if self.stored != self.layers else ()
        self.softmax_layers, self.is_endless = spec.softmax_layers, spec.is_endless(pattern)
        self.has_full_heads = any(rule.window is None for groups in self.layers for rule, _ in groups)
        self.table = spec.context - spec.first_position if spec.has_position_table else 0  # of learned positions
        unaffected = min(pattern.window + pattern.sinks, 2**62)
        self.exact_from = max(unaffected, spec.context if self.has_full_heads else STOCK_ANGLES)
        self.specs = self.specs_for(self.layers)
        self.texts = tuple(each.to_json() for each in self.specs)
        # Layers of one kind may share a store.
        self.kinds = tuple((a[2:], b.has_sink_logits) for a, b in zip(self.specs, spec.layers, strict=True))
        self.paths = {_name(rotary): tuple(_name(rotary).split(".")) for rotary in spec.rotaries}

    def specs_for(self, layers: Layers) -> tuple[AttentionSpec, ...]:
        specs = []
        for groups, layer in zip(layers, self.spec.layers, strict=True):
            spec = AttentionSpec(groups, self.pattern.sinks, softcap=layer.softcap, two_sided=self.spec.is_encoder)
            if rotary := layer.rotary:
                spec = spec._replace(frequencies=_name(rotary), exact_from=self.exact_from)
                spec = spec._replace(first_rotated=rotary.start, interleaved=rotary.interleaved)
            specs.append(spec)
        return tuple(specs)

    def attention(self, base: Any, highest: Tensor | int | None = None) -> ModelAttention:
        """With the frequencies that the model holds now: a cast rounds them, and longrope's follow `highest`."""
        frequencies: Any = {}
        for name, path in self.paths.items():
            if self.spec.rope_switch is not None and highest is not None:
                frequencies[name] = _frequencies_at(functools.reduce(getattr, path[:-1], base), path[-1], highest)
            else:
                frequencies[name] = functools.reduce(getattr, path, base)
        return ModelAttention(self.specs, self.texts, frequencies, self.backend, self.sources)


def _name(rotary: RotarySpec) -> str:
    return f"{rotary.module}.{rotary.buffer}"


def _frequencies_at(module: Any, buffer: str, position: Tensor | int) -> Tensor:
    """A copy, as the module overwrites its own at each call."""
    like, kind = getattr(module, buffer), buffer.removesuffix("inv_freq").rstrip("_")
    module(like, like.new_zeros(1, 1, dtype=torch.int64) + position, **({"layer_type": kind} if kind else {}))
    return getattr(module, buffer).clone()


def attachment_of(base: Any) -> Attachment | None:
    return getattr(base, ATTRIBUTE, None)
