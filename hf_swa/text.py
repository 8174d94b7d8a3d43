"""Figures and tables as plain text."""

from collections.abc import Sequence


def size(count: float) -> str:
    power = min(max((int(count).bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:,.1f} {' KMG'[power]}iB"


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first to the left and the others to the right. Control characters in users' text never reach the terminal."""
    rows = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
