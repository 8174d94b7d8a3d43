"""Going on past a table of learned positions.

When a row's positions run out, it starts a new document: its sinks and its latest tokens again, then the new ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..layout import Ledger
from ..pattern import Pattern


def tokens_kept(pattern: Pattern, table: int) -> int:
    """The latest tokens that are read again: a window or a third of the table, but with the sinks at most half."""
    return min(max(pattern.window - 1, table // 3 - pattern.sinks), table // 2 - pattern.sinks)


def refuse(position: int, table: int, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"position {position} is past the end of this model's table of {table} learned positions; {reason}"
    )


class Restart:
    """A call's input with the tokens to read again put in, and the way back to the caller's columns."""

    def __init__(
        self, ledger: Ledger, ids: np.ndarray, real: np.ndarray, positions: np.ndarray, pattern: Pattern, table: int
    ) -> None:
        """`positions` are the table's, so they leave out what earlier restarts dropped."""
        self.before, self.outer = ledger, ledger.advance(real, positions, 0)[1]
        self.dropped, lines, kept = [], [], tokens_kept(pattern, table)
        for index, row in enumerate(ledger.rows):
            text, dropped, lost = None if row.text is None else list(row.text), row.dropped, 0
            line: list[tuple[int, int, int]] = []
            for column in real[index].nonzero()[0].tolist():
                if not (position := int(positions[index, column])):
                    text, dropped, lost = [], 0, 0
                if text is None or position - lost != len(text):
                    raise refuse(positions.max(), table, "going on needs input_ids, and position_ids without jumps")
                if len(text) == table:
                    text = text[: pattern.sinks] + text[table - kept :]
                    lost += table - len(text)
                    line += [(token, at, -1) for at, token in enumerate(text)]
                line.append((ids[index, column], len(text), column))
                text.append(ids[index, column])
            self.dropped.append(dropped + lost)
            lines.append(line)
        width = max(map(len, lines))
        padded = np.array([[(0, 0, -2)] * (width - len(line)) + line for line in lines], dtype=np.int64)
        self.ids, self.positions, columns = np.moveaxis(padded, 2, 0).copy()
        self.real = columns > -2
        self.from_end = np.ones(real.shape, dtype=np.int64)  # where each of the caller's columns now lies
        rows, places = (columns >= 0).nonzero()
        self.from_end[rows, columns[rows, places]] = width - places

    def keep(self, keep: int) -> int:
        return int(self.from_end[:, -keep:].max()) if keep else 0

    def restore(self, output: Any, keep: int) -> Any:
        def gather(hidden: Tensor) -> Tensor:
            index = torch.from_numpy(hidden.shape[1] - self.from_end[:, -keep:]).to(hidden.device)
            return hidden.take_along_dim(index[..., None], 1)

        states = output.hidden_states and tuple(map(gather, output.hidden_states))
        return replace(output, last_hidden_state=gather(output.last_hidden_state), hidden_states=states)

    def ledger(self, inner: Ledger) -> Ledger:
        """What the cache now holds, in the caller's columns. A row that began anew cannot go back."""
        rows = tuple(
            row._replace(
                padding=outer.padding,
                dropped=dropped,
                first_column=old.first_column if row.first_column == old.first_column else self.outer.columns - 1,
            )
            for row, old, outer, dropped in zip(
                inner.rows, self.before.rows, self.outer.rows, self.dropped, strict=True
            )
        )
        return Ledger(rows, self.outer.columns)
