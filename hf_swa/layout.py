"""Where each token stands: its row, its document and its index there. All of it lives on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .errors import InputError, RollbackError
from .pattern import MAX_PINS


class Span(NamedTuple):
    """The real tokens that one call adds to a document, in adjacent rows that agree on their start and number."""

    rows: slice  # rows of the batch, and so of the cache
    start: int  # the first token's index within its document
    columns: np.ndarray  # [rows, tokens], in the call's input
    positions: np.ndarray  # [rows, tokens]
    sink_positions: np.ndarray  # [rows, sinks so far]
    is_last: bool  # no later document follows in these rows
    pins: np.ndarray  # the indices of the document's pinned tokens so far
    pin_positions: np.ndarray  # [rows, those]

    @property
    def height(self) -> int:
        return self.columns.shape[0]

    @property
    def length(self) -> int:
        return self.columns.shape[1]

    @property
    def end(self) -> int:
        return self.start + self.length


class Row(NamedTuple):
    """What one row of a batch has seen."""

    tokens: int = 0  # real tokens in its current document
    sink_positions: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()  # runs of columns
    first_column: int = 0  # where the current document began, if another came before it
    floor: int = 0  # the fewest tokens that the cache can still go back to
    pins: tuple[tuple[int, int], ...] = ()  # the index and the position of each pinned token
    text: tuple[int, ...] | None = ()  # its tokens, for a learned position table; None if they are not known
    dropped: int = 0  # tokens of the document that were left behind when such a table ran out

    def padded(self, runs: Iterable[tuple[int, int]]) -> "Row":
        padding = self.padding
        for a, b in runs:
            padding = (*padding[:-1], (padding[-1][0], b)) if padding and padding[-1][1] == a else (*padding, (a, b))
        return self._replace(padding=padding)

    def real_between(self, first: int, stop: int) -> int:
        return stop - first - sum(max(min(b, stop) - max(a, first), 0) for a, b in self.padding)

    def rewind(self, column: int, columns: int) -> "Row":
        """The row as it was before `column`, of the `columns` that it has seen."""
        tokens = self.tokens - self.real_between(column, columns)
        if 0 < column <= self.first_column:
            raise RollbackError(
                "the cache cannot go back into an earlier packed document, or before its positions ran out"
            )
        if 0 < tokens < self.floor:
            raise RollbackError(
                f"the cache cannot go back {self.tokens - tokens} tokens, only {self.tokens - self.floor}: older keys "
                "have left the window. Call cache.activate_past_recording() before adding tokens that you may take "
                "back, keep a copy.deepcopy of the cache, or run the text again without it"
            )
        padding = tuple((a, min(b, column)) for a, b in self.padding if a < column)
        if tokens <= 0:
            return Row(padding=padding)
        return self._replace(
            tokens=tokens,
            sink_positions=self.sink_positions[:tokens],
            padding=padding,
            pins=tuple(pin for pin in self.pins if pin[0] < tokens),
            text=self.text and self.text[:tokens],
        )


@dataclass(frozen=True)
class Ledger:
    """What a batch has seen. It is immutable, so a call that fails early leaves a cache's ledger as it was."""

    rows: tuple[Row, ...] = ()
    columns: int = 0

    @property
    def longest(self) -> int:
        return max((row.tokens for row in self.rows), default=0)

    def for_batch(self, size: int) -> "Ledger":
        if not self.columns:
            return Ledger((Row(),) * size)
        if size != len(self.rows):
            raise InputError(
                f"the cache holds {len(self.rows)} rows and the input has {size}; use cache.batch_repeat_interleave() "
                "or cache.batch_select_indices() to match them"
            )
        return self

    def next_positions(self, real: np.ndarray) -> np.ndarray:
        """The position ids that follow from a padding mask."""
        counts = np.array([row.tokens + row.dropped for row in self.rows])
        return (counts[:, None] + real.cumsum(1) - 1) * real

    def advance(
        self,
        real: np.ndarray,
        positions: np.ndarray,
        sinks: int,
        pinned: np.ndarray | None = None,
        ids: np.ndarray | None = None,
    ) -> tuple[list[Span], "Ledger"]:
        """Number the tokens of one call; every array is [batch, columns]."""
        parts: list[Span] = []
        rows = []
        for index, row in enumerate(self.rows):
            columns = real[index].nonzero()[0]
            at = positions[index, columns]
            if len(columns) < real.shape[1]:
                row = row.padded(_runs(~real[index], self.columns))
            bounds = sorted({0, len(columns), *(at == 0).nonzero()[0].tolist()})
            for a, b in zip(bounds, bounds[1:], strict=False):
                if at[a] == 0 and row.tokens:
                    row = Row(padding=row.padding, first_column=self.columns + int(columns[a]))
                start = row.tokens
                new_sinks = at[a:b][: max(sinks - start, 0)].tolist()
                pins, text = row.pins, None
                if pinned is not None:
                    new = pinned[index, columns[a:b]].nonzero()[0].tolist()
                    pins += tuple((start + i, int(at[a + i])) for i in new if start + i >= sinks)
                    if len(pins) > MAX_PINS:
                        raise InputError(
                            f"global_attention_mask marks {len(pins)} tokens of one text; the most is {MAX_PINS}"
                        )
                if ids is not None and row.text is not None and at[b - 1] == start + b - a - 1:
                    text = (*row.text, *ids[index, columns[a:b]].tolist())
                row = row._replace(
                    tokens=start + b - a, sink_positions=(*row.sink_positions, *new_sinks), pins=pins, text=text
                )
                arrays = columns[None, a:b], at[None, a:b], np.array([row.sink_positions], dtype=np.int64)
                pairs = np.array(pins, dtype=np.int64).reshape(-1, 2).T
                parts.append(Span(slice(index, index + 1), start, *arrays, b == len(columns), pairs[0], pairs[1:]))
            rows.append(row)
        return _merge(parts), Ledger(tuple(rows), self.columns + real.shape[1])

    def rewind(self, columns: int) -> "Ledger":
        return Ledger(tuple(row.rewind(columns, self.columns) for row in self.rows), columns)

    def check_pins(self, pinned: np.ndarray, sinks: int) -> None:
        """A mask over the columns already seen may repeat earlier pins, but not add any."""
        for row, marks in zip(self.rows, pinned, strict=True):
            real = np.arange(self.columns) >= row.first_column
            for a, b in row.padding:
                real[a:b] = False
            if set(marks[real].nonzero()[0].tolist()) - {*range(sinks), *(index for index, _ in row.pins)}:
                raise InputError(
                    "global_attention_mask pins a token that the cache has already read without a pin; "
                    "pin it when it is first given, or run the text again without the cache"
                )

    def follow_mask(self, real: np.ndarray) -> "Ledger":
        """Obey a mask over the columns already seen. It may hide the end of a row, such as the filler after EOS."""
        rows = list(self.rows)
        for index, (row, total) in enumerate(zip(rows, real.sum(1).tolist(), strict=True)):
            seen = row.real_between(0, self.columns)
            if total == seen and not any(real[index, a:b].any() for a, b in row.padding):
                continue
            stop = int(real[index].nonzero()[0].max(initial=-1)) + 1
            if total != row.real_between(0, stop) or any(real[index, a:b].any() for a, b in row.padding):
                raise InputError(
                    f"attention_mask disagrees with the cache about the padding in row {index}; "
                    "pass the same mask for earlier tokens (given none, generate hides every pad token, generated ones "
                    "too), or run the text again without the cache"
                )
            row = row.rewind(stop, self.columns)
            rows[index] = row.padded([(stop, self.columns)])
        return replace(self, rows=tuple(rows))


def _runs(flags: np.ndarray, offset: int) -> Iterator[tuple[int, int]]:
    edges = (np.diff(flags, prepend=False, append=False).nonzero()[0] + offset).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


def _merge(parts: list[Span]) -> list[Span]:
    """Join one-row spans that can be computed as a batch."""
    groups: list[list[Span]] = []
    for part in parts:
        last = groups[-1][-1] if groups else None
        alike = last is not None and last.is_last and part.is_last and (last.start, last.end) == (part.start, part.end)
        if last is not None and alike and last.rows.stop == part.rows.start and np.array_equal(last.pins, part.pins):
            groups[-1].append(part)
        else:
            groups.append([part])
    return [
        group[0]._replace(
            rows=slice(group[0].rows.start, group[-1].rows.stop),
            columns=np.concatenate([part.columns for part in group]),
            positions=np.concatenate([part.positions for part in group]),
            sink_positions=np.concatenate([part.sink_positions for part in group]),
            pin_positions=np.concatenate([part.pin_positions for part in group]),
        )
        for group in groups
    ]
