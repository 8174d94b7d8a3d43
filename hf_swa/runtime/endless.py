"""Going on past a table of learned positions.

When a row's positions run out, it starts a new document: its sinks and its latest tokens again, then the new ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cache.state import BatchState, Placement
from ..cache.window import Extent
from ..errors import UnsupportedError
from ..spec.pattern import Pattern
from .tokens import Tokens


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
        self,
        before: BatchState,
        after: BatchState,
        extent: Extent,
        placement: Placement,
        tokens: Tokens,
        pattern: Pattern,
    ) -> None:
        """`after`, `extent` and `placement` are as if the table went on. They leave out what was dropped earlier."""
        assert tokens.ids is not None
        self.before, self.after, self.columns, table = before, after, extent.columns, before.text.shape[1] - 1
        ids, real, positions = (x.cpu().numpy() for x in (tokens.ids, placement.indices >= 0, placement.positions))
        self.dropped, lines, kept = [], [], tokens_kept(pattern, table)
        rows = zip(before.text.tolist(), before.counts[:, 0].tolist(), before.dropped[:, 0].tolist(), strict=True)
        for index, (known, count, dropped) in enumerate(rows):
            text, lost = None if -1 in known[:count] else known[:count], 0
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
        ids, positions, columns = np.moveaxis(padded, 2, 0).copy()
        new_ids, at, is_real = (torch.from_numpy(x).to(tokens.ids.device) for x in (ids, positions, columns > -2))
        self.tokens = Tokens({"input_ids": new_ids}, is_real, at)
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

    def outer(self, state: BatchState, extent: Extent) -> tuple[BatchState, Extent]:
        """What the cache now holds, in the caller's columns. A row that began anew cannot go back."""
        first = torch.where(state.first_column == self.before.first_column, state.first_column, self.after.columns - 1)
        dropped = state.dropped.new_tensor(self.dropped)[:, None]
        state = state.but(columns=self.after.columns, padding=self.after.padding, first_column=first, dropped=dropped)
        return state, Extent(self.columns, extent.tokens, extent.tokens - 1)
