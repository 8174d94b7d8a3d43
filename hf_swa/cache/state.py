"""What each row of a batch has seen, as small tensors on the model's device. No method here needs to read them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, RollbackError
from .checks import require
from .slots import NOWHERE

NO_PIN = 2**61


class Placement(NamedTuple):
    """Where a call's tokens stand. Each tensor is [batch, columns], and padding is NOWHERE."""

    indices: Tensor  # within the token's document
    positions: Tensor
    kept: Tensor  # the same, for the last document of each row alone
    pinned: Tensor | None = None
    pin_order: Tensor | None = None  # of the kept tokens that are pinned


class BatchState(NamedTuple):
    """Each tensor is [batch, 1] unless it says otherwise. Methods return a new state, so a failed call spoils none."""

    counts: Tensor  # real tokens in the current document
    columns: Tensor
    first_column: Tensor  # where the current document began, if another came before it
    floor: Tensor  # the fewest tokens that the cache can go back to, as of the last time that it did
    dropped: Tensor  # tokens of the document that were left behind when a learned position table ran out
    sink_positions: Tensor  # [batch, sinks + 1]; the last takes the writes that go nowhere
    pins: Tensor  # [batch, n]: the indices of the pinned tokens, then NO_PIN
    pin_positions: Tensor  # [batch, n]
    padding: Tensor  # [batch, n]: which of the first columns are padding; no later one is
    text: Tensor  # [batch, table + 1] or empty: the document's tokens, or -1, to read again when the table runs out

    @classmethod
    def empty(cls, batch: int, sinks: int, table: int, device: torch.device) -> "BatchState":
        def zeros(width: int = 1, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(batch, width, dtype=dtype, device=device)

        counters = zeros(), zeros(), zeros(), zeros(), zeros()
        return cls(*counters, zeros(sinks + 1), zeros(0), zeros(0), zeros(0, torch.bool), zeros(table and table + 1))

    @property
    def sinks(self) -> int:
        return self.sink_positions.shape[1] - 1

    def but(self, **changes: Tensor) -> "BatchState":
        """`_replace`, whose result torch 2.11 cannot hand out of a compiled call."""
        return BatchState(*[changes.get(name, value) for name, value in zip(BatchState._fields, self, strict=True)])

    def overwrite(self, other: "BatchState") -> None:
        """In place, for a graph that has captured these tensors."""
        for held, new in zip(self, other, strict=True):
            if held is not new:
                held.copy_(new)

    def widened(self, padding: int = 0, pins: int = 0) -> "BatchState":
        """With space for the padding of this many columns, and for this many pins."""
        state = self
        if padding > self.padding.shape[1]:
            state = state.but(padding=F.pad(self.padding, (0, padding - self.padding.shape[1])))
        if pins > self.pins.shape[1]:
            more = 0, pins - self.pins.shape[1]
            state = state.but(pins=F.pad(self.pins, more, value=NO_PIN), pin_positions=F.pad(self.pin_positions, more))
        return state

    def advance(
        self, columns: int, real: Tensor | None, positions: Tensor | None, ids: Tensor | None = None
    ) -> tuple[Placement, "BatchState"]:
        """Number the next tokens. A document begins where `positions` is 0; without them, they are the indices."""
        state, index = self, self.counts
        if real is not None:
            index = real.cumsum(1) + (index - 1)
            at = self.columns + torch.arange(columns, device=index.device)
            state = state.but(padding=self.padding.scatter(1, at, ~real))
        elif columns > 1:
            index = index + torch.arange(columns, device=index.device)
        kept = index
        if positions is not None:
            begins = positions == 0 if real is None else (positions == 0) & real
            origin = (index * begins).cummax(1)[0] if columns > 1 else index * begins
            index, is_earlier = index - origin, origin < origin[:, -1:]
            kept, is_new = index.masked_fill(is_earlier, NOWHERE), origin[:, -1:] > 0
            first = torch.where(is_new, self.columns + is_earlier.sum(1, keepdim=True), self.first_column)
            state = state._forgetting(is_new).but(first_column=first)
        counts = (index[:, -1:] if columns > 1 else index) + 1
        if positions is None:
            positions = index if real is None else index * real
        if real is not None:
            index, kept = index.masked_fill(~real, NOWHERE), kept.masked_fill(~real, NOWHERE)
        if self.text.shape[1]:
            known = torch.full_like(kept, -1) if ids is None else torch.where(positions == index, ids, -1)
            state = state.but(text=_noted(self.text, kept, known))
        sink_positions = _noted(self.sink_positions, kept, positions)
        state = state.but(counts=counts, columns=self.columns + columns, sink_positions=sink_positions)
        return Placement(index, positions, kept), state

    def _forgetting(self, rows: Tensor) -> "BatchState":
        pins = self.pins.masked_fill(rows, NO_PIN) if self.pins.shape[1] else self.pins
        return self.but(floor=self.floor.masked_fill(rows, 0), dropped=self.dropped.masked_fill(rows, 0), pins=pins)

    def pins_by_document(self, before: "BatchState", placement: Placement, pinned: Tensor) -> tuple[Tensor, Tensor]:
        """Of the tokens that led from `before` to here: which are pins, and how many their document then has."""
        pinned = pinned & (placement.indices >= self.sinks)
        total = pinned.cumsum(1) + (before.pins < NO_PIN).sum(1, keepdim=True)
        return pinned, total - ((total - pinned.long()) * (placement.indices == 0)).cummax(1)[0]

    def pin(self, placement: Placement, pinned: Tensor, total: Tensor) -> tuple[Placement, "BatchState"]:
        """Note what `pins_by_document` found."""
        order = torch.where(pinned & (placement.kept >= 0), total - 1, NOWHERE)
        pins = _noted(F.pad(self.pins, (0, 1)), order, placement.indices)[:, :-1]
        positions = _noted(F.pad(self.pin_positions, (0, 1)), order, placement.positions)[:, :-1]
        return placement._replace(pinned=pinned, pin_order=order), self.but(pins=pins, pin_positions=positions)

    def real(self, columns: int) -> Tensor:
        """Of the first columns, which must have been seen."""
        return ~self.widened(columns).padding[:, :columns]

    def check_pins(self, pinned: Tensor, may_read: bool) -> None:
        """A mask over the columns already seen may repeat earlier pins, but not add any."""
        real = self.real(pinned.shape[1])
        index = real.cumsum(1) - 1 - (real.sum(1, keepdim=True) - self.counts)
        pins = F.pad(self.pins, (0, 1), value=NO_PIN)
        is_known = pins.gather(1, torch.searchsorted(pins, index)) == index
        message = (
            "global_attention_mask pins a token that the cache has already read without a pin; "
            "pin it when it is first given, or run the text again without the cache"
        )
        require(is_known | ~(pinned & real) | (index < self.sinks), may_read, InputError, message)

    def hidden_by(self, real: Tensor, may_read: bool) -> Tensor:
        """A mask over the columns already seen may hide the end of a row, such as the filler after EOS: from where?"""
        was, order = self.real(real.shape[1]), torch.arange(1, real.shape[1] + 1, device=real.device)
        stop = (real * order).amax(1, keepdim=True)
        message = (
            "attention_mask disagrees with the cache about the padding; pass the same mask for earlier tokens (given "
            "none, generate hides every pad token, generated ones too), or run the text again without the cache"
        )
        require(real == (was & (order <= stop)), may_read, InputError, message)
        return stop

    def settled(self, limit: int, room: int) -> "BatchState":
        """With the floor of a cache that holds `limit` tokens, `room` of them beyond the window."""
        return self.but(floor=torch.maximum(self.floor, (self.counts - room - 1) * (self.counts > limit)))

    def rewound(self, stop: Tensor, columns: int, may_read: bool) -> "BatchState":
        """With the tokens from column `stop` on, of the `columns` seen, turned into padding."""
        padding, at = (
            self.widened(columns).padding,
            torch.arange(max(columns, self.padding.shape[1]), device=stop.device),
        )
        gone = (at >= stop) & (at < self.columns) & ~padding
        counts = (self.counts - gone.sum(1, keepdim=True)).clamp(min=0)
        message = "the cache cannot go back into an earlier packed document, or before its positions ran out"
        require((stop == 0) | (stop > self.first_column) | (counts == self.counts), may_read, RollbackError, message)
        message = (
            "the cache cannot go back that far: older keys have left the window. Call cache.activate_past_recording() "
            "before adding tokens that you may take back, keep a copy.deepcopy of the cache, or run the text again "
            "without it"
        )
        require((counts == 0) | (counts >= self.floor), may_read, RollbackError, message)
        state = self.but(pins=self.pins.masked_fill(self.pins >= counts, NO_PIN))._forgetting(counts == 0)
        return state.but(counts=counts, first_column=self.first_column * (counts > 0), padding=padding | gone)


def _noted(table: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """What has no place in the table goes to its last column."""
    last = table.shape[1] - 1
    return table.scatter(1, index.clamp(-1, last) % (last + 1), values)
