"""Reading head scores as DuoAttention and PruLong publish them: a row for each layer, a column for each KV head."""

import math
import re

from ..errors import InputError
from .sizes import KVShape


def _cells(line: str) -> list[str]:
    """A comma is a decimal mark wherever something else separates the cells."""
    separator = next((x for x in "\t;|" if x in line), None) or (None if re.search(r"\d\s+-?\d", line) else ",")
    cells = [cell.strip().strip('"').replace(",", ".") for cell in line.split(separator)]
    return cells[: max((n + 1 for n, cell in enumerate(cells) if cell), default=0)]


def _number(cell: str) -> float | None:
    try:
        return float(cell) if math.isfinite(float(cell)) else None
    except ValueError:
        return None


def _counts(cells: list[str]) -> bool:
    """Whether these number the layers or the heads."""
    return any([_number(cell) for cell in cells] == list(range(first, first + len(cells))) for first in (0, 1))


def _is_heading(cells: list[str], heads: int) -> bool:
    """Two numbers that count could as well be a mask's row."""
    return _number(cells[-1]) is None or (len(cells) > 2 and _counts(cells[-heads:]))


def read_table(text: str, kv: KVShape) -> list[list[float]]:
    """Only their order matters, so values need not lie in 0 to 1. A title, a header and row labels are left out."""
    layers, heads = len(kv.layers), max(kv.heads)
    lines = enumerate(text.splitlines(), 1)
    rows = [(n, cells) for n, line in lines if (cells := _cells(line))]
    while len(rows) > layers and _is_heading(rows[0][1], heads):
        del rows[0]
    labels = [cells[0] for _, cells in rows]
    if all(len(cells) == heads + 1 for _, cells in rows) and (_counts(labels) or {*map(_number, labels)} == {None}):
        rows = [(n, cells[1:]) for n, cells in rows]
    for n, cells in rows:
        if (wrong := next((cell for cell in cells if _number(cell) is None), None)) is not None:
            raise InputError(f"line {n} has {wrong[:40]!r}, which is not a finite number")
        if len(cells) != heads:
            raise InputError(f"line {n} has {len(cells)} columns, and this model's layers have {heads} KV heads")
    if len(rows) != layers:
        raise InputError(f"it has {len(rows)} rows, and this model has {layers} layers")
    return [[float(cell) for cell in cells] for _, cells in rows]
