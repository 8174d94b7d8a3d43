"""Where a call's tokens stand: one integer tensor on the host, and the runs of tokens that it describes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .memo import Memo


class Span(NamedTuple):
    """The real tokens that one call adds to a document, in adjacent rows that agree on their start and number."""

    rows: slice
    start: int  # the first token's index within its document
    columns: np.ndarray  # [rows, tokens], in the call's input
    positions: np.ndarray  # [rows, tokens]
    sink_positions: np.ndarray  # [rows, sinks so far]
    pin_positions: np.ndarray  # [rows, pinned tokens so far]
    pins: np.ndarray  # the indices of those
    is_last: bool  # no later document follows in these rows

    @property
    def height(self) -> int:
        return self.columns.shape[0]

    @property
    def length(self) -> int:
        return self.columns.shape[1]

    @property
    def end(self) -> int:
        return self.start + self.length


def pack(
    index: Tensor, positions: Tensor, pinned: Tensor | None, sink_positions: Tensor, pins: Tensor, pin_positions: Tensor
) -> Tensor:
    """The first three are [batch, columns], with a negative index for padding. The others describe earlier tokens."""
    marks = torch.zeros_like(index) if pinned is None else pinned.long()
    return torch.cat([index, positions.long(), marks, sink_positions, pins, pin_positions], 1).cpu()


class Layout(Memo):
    """A packed layout, read once for all layers."""

    def __init__(self, packed: np.ndarray, columns: int, sinks: int) -> None:
        super().__init__()
        self.packed, self.pin_slots = packed, (packed.shape[1] - 3 * columns - sinks) // 2
        fields = np.split(packed, np.cumsum([columns] * 3 + [sinks, self.pin_slots]), 1)
        rows = enumerate(zip(*fields, strict=True))
        self.spans = _merge([span for row, values in rows for span in _spans(row, *values)])
        self.is_whole = bool(self.spans) and self.spans[0].columns.shape == (len(packed), columns)

    @classmethod
    def of(cls, packed: Tensor, columns: int, sinks: int) -> "Layout":
        """Kept on the tensor, so it lives as long as the call and its backward pass. A compiler may refill a tensor."""
        known, values = vars(packed).get("swa_layout"), packed.numpy()
        if known is None or not np.array_equal(known.packed, values):
            known = vars(packed)["swa_layout"] = cls(values.copy(), columns, sinks)
        return known


def _spans(row: int, index: Any, positions: Any, pinned: Any, sinks: Any, pins: Any, pin_positions: Any) -> list[Span]:
    real = (index >= 0).nonzero()[0]
    documents = [columns for columns in np.split(real, (index[real] == 0).nonzero()[0]) if len(columns)]
    spans = []
    for columns in documents:
        start, at, new = int(index[columns[0]]), positions[columns], columns[pinned[columns] > 0]
        arrays = (
            columns,
            at,
            np.concatenate([sinks[:start], at[: max(len(sinks) - start, 0)]]),
            np.concatenate([pin_positions[pins < start], positions[new]]),
        )
        indices = np.concatenate([pins[pins < start], index[new]])
        a, b, c, d = (array[None] for array in arrays)
        spans.append(Span(slice(row, row + 1), start, a, b, c, d, indices, columns is documents[-1]))
    return spans


def _merge(spans: list[Span]) -> list[Span]:
    """Join one-row spans that can be computed as a batch."""
    groups: list[list[Span]] = []
    for span in spans:
        last = groups[-1][-1] if groups else None
        alike = last is not None and last.is_last and span.is_last and (last.start, last.end) == (span.start, span.end)
        if last is not None and alike and last.rows.stop == span.rows.start and np.array_equal(last.pins, span.pins):
            groups[-1].append(span)
        else:
            groups.append([span])
    names = ("columns", "positions", "sink_positions", "pin_positions")
    stacked: list[Any] = [
        {name: np.concatenate([getattr(x, name) for x in group]) for name in names} for group in groups
    ]
    return [
        group[0]._replace(rows=slice(group[0].rows.start, group[-1].rows.stop), **arrays)
        for group, arrays in zip(groups, stacked, strict=True)
    ]
