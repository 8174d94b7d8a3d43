"""What each layer's attention looks like, and the rule that a pattern gives each of its heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..errors import InputError, UnsupportedError
from .pattern import NO_SOFTMAX, HeadGroup, Layers, Pattern, Rule


@dataclass(frozen=True)
class RotarySpec:
    """Which channels of the queries and keys turn with the position, and how fast."""

    module: str  # its path in the base model
    buffer: str  # the name of its frequencies
    start: int  # the first channel that turns
    width: int  # how many do
    interleaved: bool = False  # a channel turns with its neighbour, and not with the one `width / 2` away
    # The module returns a cosine and a sine for each frequency: all of them twice, each twice, once, or as one number.
    table: Literal["halves", "pairs", "once", "complex"] = "halves"


@dataclass(frozen=True)
class LayerSpec:
    """The defaults describe a layer that does not attend."""

    window: int | None = NO_SOFTMAX  # its own; None for full attention
    heads: int = 0
    kv_heads: int = 0
    key_width: int = 0
    value_width: int = 0
    rotary: RotarySpec | None = None
    softcap: float | None = None
    has_sink_logits: bool = False  # each head has a learned score that takes attention and gives no value
    source: int | None = None  # the earlier layer whose keys and values it uses
    latent_width: int | None = None  # the numbers for each token in the stock cache, if that holds them compressed

    @property
    def attends(self) -> bool:
        return self.window != NO_SOFTMAX

    @property
    def stores(self) -> bool:
        return self.attends and self.source is None

    @property
    def patched(self) -> "LayerSpec":
        """Our cache holds each head's keys whole, and pads the values to their width."""
        return replace(self, value_width=self.key_width, latent_width=None)

    @property
    def takes_int4(self) -> bool:
        """It packs pairs of channels, and its rotation would mix a narrower value with its padding."""
        return self.key_width == self.value_width and self.key_width % 2 == 0


def own_groups(layers: Sequence[LayerSpec]) -> Layers:
    """The layers as they are without a pattern."""
    return tuple((HeadGroup(Rule(x.window), tuple(range(x.kv_heads))),) if x.attends else () for x in layers)


def all_full(pattern: Pattern, layers: Sequence[LayerSpec]) -> Pattern:
    """With every head full: the original model, but for the pattern's rounding."""
    return replace(pattern, full_heads={n: tuple(range(x.kv_heads)) for n, x in enumerate(layers) if x.stores})


def resolve(pattern: Pattern, layers: Sequence[LayerSpec]) -> Layers:
    """Group each layer's KV heads by their rule. A layer that uses another's keys follows that layer."""
    _check(pattern, layers)
    resolved = []
    for index, layer in enumerate(layers):
        every = tuple(range(layer.kv_heads))
        chosen = pattern.full_heads.get(index if layer.source is None else layer.source, ())
        full, kv_dtype = (every, None) if pattern.leaves_alone(layer.window) else (chosen, pattern.kv_dtype)
        if full and kv_dtype == "int4" and not layer.takes_int4:
            raise UnsupportedError(
                f"int4 needs keys and values of one even width, and layer {index} has {layer.key_width} and "
                f"{layer.value_width}; use int8"
            )
        windowed = HeadGroup(Rule(pattern.window, pattern.sinks, True), tuple(x for x in every if x not in full))
        own = HeadGroup(Rule(layer.window, kv_dtype=kv_dtype), full)
        resolved.append(tuple(group for group in (windowed, own) if group.heads))
    return tuple(resolved)


def _check(pattern: Pattern, layers: Sequence[LayerSpec]) -> None:
    for index, heads in pattern.full_heads.items():
        if index >= len(layers):
            raise InputError(f"layer {index} is out of range: the model has layers 0 to {len(layers) - 1}")
        layer = layers[index]
        if layer.attends and heads[-1] >= layer.kv_heads:
            raise InputError(
                f"head {heads[-1]} of layer {index} is out of range: it has KV heads 0 to {layer.kv_heads - 1}"
            )
        if layer.source is not None and not set(heads) <= set(pattern.full_heads.get(layer.source, ())):
            raise InputError(
                f"layer {index} uses the keys and values of layer {layer.source}, and follows its pattern; "
                f"keep layer {layer.source} full instead"
            )
