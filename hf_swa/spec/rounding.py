"""The formats that full heads' keys and values can be rounded to, and their bytes."""

from typing import Any

from ..errors import InputError

BITS = {"fp8": 8, "int8": 8, "int4": 4}  # of each number
SCALE_BYTES = 4  # of each key, and of each value


def check_kv_dtype(value: Any) -> None:
    if value is not None and not (isinstance(value, str) and value in BITS):
        raise InputError(f"kv_dtype must be {', '.join(map(repr, BITS))} or None, got {value!r}")


def read_kv_dtype(option: str) -> str | None:
    """As an option, where None is "not given"."""
    return None if option == "none" else option


def vector_bytes(width: int, kv_dtype: str | None, item: int) -> int:
    """Of one head's key or value. Unrounded, each number takes `item`."""
    return width * item if kv_dtype is None else width * BITS[kv_dtype] // 8 + SCALE_BYTES
