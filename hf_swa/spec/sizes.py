"""Counts of bytes: how users write them, and how many a cache takes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .layers import LayerSpec, own_groups, resolve
from .pattern import Layers, Pattern
from .rounding import vector_bytes

MAX_ROOM = 16
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def read_size(text: object) -> float | None:
    """The bytes in a size such as 2GiB or 500 MB."""
    found = re.fullmatch(r"(\d*\.?\d+)\s*(|[kmg]i?)b", str(text).strip().lower())
    return float(found[1]) * _BYTES[found[2]] if found else None


def size(count: float) -> str:
    power = min(max((int(count).bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:,.1f} {' KMG'[power]}iB"


def usual_room(layers: Layers) -> int:
    """The tokens that a ring keeps after they have left the window, for rolling back."""
    return min(max(group.rule.window or 0 for groups in layers for group in groups) // 8 + 2, MAX_ROOM)


def grown(tokens: int) -> int:
    """Storage grows in steps of about 3%."""
    return tokens + max(tokens // 32, 32)


class KVShape(NamedTuple):
    """What a model caches. A layer that uses another's keys and values costs nothing."""

    layers: Sequence[LayerSpec]
    item: int  # the bytes of one number

    @property
    def heads(self) -> list[int]:
        """The KV heads that each layer stores."""
        return [layer.kv_heads * layer.stores for layer in self.layers]

    @property
    def patched(self) -> "KVShape":
        return self._replace(layers=[layer.patched for layer in self.layers])

    def token_bytes(self, layer: LayerSpec, heads: int, kv_dtype: str | None) -> int:
        """Of one token in some heads of a layer."""
        if layer.latent_width:
            return layer.latent_width * self.item
        return heads * sum(vector_bytes(width, kv_dtype, self.item) for width in (layer.key_width, layer.value_width))

    def seen(self, groups: Layers, length: int, room: int = 0) -> int:
        """The bytes that the last of `length` tokens sees, and `room` more tokens in each head that has dropped any."""
        return sum(
            self.token_bytes(layer, len(heads), rule.kv_dtype)
            * (rule.keys(length) + room * (rule.keys(length) < length))
            for layer, own in zip(self.layers, groups, strict=True)
            for rule, heads in own * layer.stores
        )

    def allocated(self, pattern: Pattern | None, length: int) -> int:
        """The most bytes that the cache allocates for one row of `length` tokens; unpatched without a pattern."""
        if pattern is None:
            return self.seen(own_groups(self.layers), length)
        groups = resolve(pattern, self.layers)
        return self.patched.seen(groups, grown(length), usual_room(groups))
