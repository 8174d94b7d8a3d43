"""Counts of bytes: how users write them, and how many slots a cache allocates."""

import re

from .pattern import Layers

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


def allocated_slots(layers: Layers, length: int) -> int:
    """The most that a cache allocates for one row of `length` tokens, summed over all KV heads."""
    tokens, room = grown(length), usual_room(layers)
    return sum(
        len(heads) * (rule.keys(tokens) + room * (rule.keys(tokens) < tokens))
        for groups in layers
        for rule, heads in groups
    )
