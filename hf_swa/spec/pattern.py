"""What is windowed: the pattern that users choose, and the rule that each head then follows."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from ..errors import InputError
from . import formats
from .rounding import check_kv_dtype

DEFAULT_SINKS = 4
MAX_PINS = 2048  # in one document
NO_SOFTMAX = 0  # as a layer's own window: it does not attend, and so has no keys


class Rule(NamedTuple):
    """Query `i` sees key `j <= i` when `i - j < window or j < sinks`. No window means full attention."""

    window: int | None
    sinks: int = 0
    pins: bool = False  # whether it also sees pinned tokens; a layer's own window does not
    kv_dtype: str | None = None  # what its keys and values are rounded to as they are written

    def is_causal_for(self, tokens: int) -> bool:
        """Whether a document of this length is too short for the rule to hide or move any key."""
        return self.window is None or tokens <= self.window + self.sinks

    def early_queries(self, start: int, length: int) -> int:
        """How many of `length` queries from token `start` on still see everything before them."""
        return length if self.window is None else min(max(self.window + self.sinks - start, 0), length)

    def keys(self, tokens: int) -> int:
        """How many keys the last of `tokens` queries sees."""
        return self.early_queries(0, tokens)

    def pairs(self, tokens: int) -> int:
        """The (query, key) pairs of a document."""
        most = self.keys(tokens)
        return most * (most + 1) // 2 + (tokens - most) * most


class HeadGroup(NamedTuple):
    """The KV heads of one layer that share a rule."""

    rule: Rule
    heads: tuple[int, ...]


Layers = tuple[tuple[HeadGroup, ...], ...]


def receptive_field(layers: Layers) -> int | None:
    """How many of the latest tokens can affect an output, sinks aside. None if all can."""
    widest = [max((rule.window or math.inf for rule, _ in groups), default=math.inf) for groups in layers]
    return None if math.inf in widest else int(sum(widest)) - len(widest) + 1


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a share from 0 to 1, such as 0.25, got {value!r}")
    return float(value)


def indices(name: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of indices, got {values!r}")
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(sorted({whole_number(f"each of {name}", value, 0) for value in values}))


@dataclass(frozen=True)
class Pattern:
    """A window, a number of sink tokens, and the KV heads of each layer that keep full attention.

    With a `kv_dtype` ("fp8", "int8" or "int4"), those heads' keys and values are rounded as they are written.
    """

    window: int
    sinks: int = DEFAULT_SINKS
    full_heads: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    kv_dtype: str | None = None

    def __post_init__(self) -> None:
        check_kv_dtype(self.kv_dtype)
        if not isinstance(self.full_heads, Mapping):
            raise InputError(f"full_heads must map layers to lists of KV heads, got {self.full_heads!r}")
        full = {
            whole_number("a layer in full_heads", layer, 0): indices(f"full_heads[{layer}]", heads)
            for layer, heads in self.full_heads.items()
        }
        object.__setattr__(self, "window", whole_number("window", self.window, 1))
        object.__setattr__(self, "sinks", whole_number("sinks", self.sinks, 0))
        object.__setattr__(self, "full_heads", MappingProxyType({k: v for k, v in sorted(full.items()) if v}))

    def __hash__(self) -> int:
        return hash((self.window, self.sinks, tuple(self.full_heads.items()), self.kv_dtype))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Pattern, (self.window, self.sinks, dict(self.full_heads), self.kv_dtype)

    def __repr__(self) -> str:
        rounding = f", kv_dtype={self.kv_dtype!r}" if self.kv_dtype else ""
        return f"Pattern(window={self.window}, sinks={self.sinks}, full_heads={dict(self.full_heads)}{rounding})"

    @property
    def num_full_heads(self) -> int:
        return sum(map(len, self.full_heads.values()))

    def leaves_alone(self, native_window: int | None) -> bool:
        """Whether a layer with this window of its own stays as it is."""
        return native_window is not None and native_window <= self.window

    def to_dict(self) -> dict[str, Any]:
        full = {str(layer): list(heads) for layer, heads in self.full_heads.items()}
        return {
            "format_version": formats.PATTERN.version,
            "window": self.window,
            "sinks": self.sinks,
            "full_heads": full,
            "kv_dtype": self.kv_dtype,
        }

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        is_first = isinstance(data, Mapping) and data.get("format_version") == 1
        formats.PATTERN.check(data, {"window", "sinks", "full_heads", *(() if is_first else ["kv_dtype"])})
        full = data["full_heads"]
        if isinstance(full, Mapping):
            full = {int(layer) if str(layer).isdecimal() else layer: heads for layer, heads in full.items()}
        return cls(data["window"], data["sinks"], full, data.get("kv_dtype"))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            data = json.loads(text)
        except ValueError as error:
            raise InputError(f"the pattern is not valid JSON: {error}") from error
        return cls.from_dict(data)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        if not Path(path).is_file():
            raise InputError(f"there is no pattern file {path}")
        return cls.from_json(Path(path).read_bytes())
