"""Figures and tables as plain text."""

import re
from collections.abc import Sequence

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def read_size(text: object) -> float | None:
    """The bytes in a size such as 2GiB or 500 MB."""
    found = re.fullmatch(r"(\d*\.?\d+)\s*(|[kmg]i?)b", str(text).strip().lower())
    return float(found[1]) * _BYTES[found[2]] if found else None


def size(count: float) -> str:
    power = min(max((int(count).bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:,.1f} {' KMG'[power]}iB"


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first to the left and the others to the right. Control characters in users' text never reach the terminal."""
    rows = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
