"""Decoding one token for each row: write it into the ring and attend over the slots where they lie."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache import Store, WindowCache
from ..layout import Ledger
from ..pattern import Rule
from ..rotary import Rotary, Turn
from .plan import Plan, Setting


class View(NamedTuple):
    """How one step meets the stores of one rule."""

    slot: Tensor  # [batch, 1, 1, 1]: where the new token goes
    used: int  # slots to attend over
    bias: Tensor | None
    turn: Turn | None


class StepPlan(Plan):
    def __init__(self, setting: Setting, cache: WindowCache, ledger: Ledger, positions: np.ndarray) -> None:
        super().__init__(setting, cache, ledger)
        self.ledger, self.positions = ledger, positions
        self.views: dict[tuple[Rule, Rotary | None], View] = {}  # given in advance for a step that is to be replayed

    def group(
        self, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        assert store is not None and self.cache is not None
        self.cache.is_torn = True
        key = rule, self.rotary
        slot, used, bias, turn = self.views.get(key) or self.once(key, k, lambda: self.view(*key, k))
        slot = slot.expand_as(k)
        keys, values = store.keys.scatter_(2, slot, k), store.values.scatter_(2, slot, v)
        if used < store.capacity:
            keys, values = keys[:, :, :used], values[:, :, :used]
        if store.pinned and (pins := self.once(("pins", *key), k, lambda: self._pins(rule, k))):
            assert bias is not None
            count, pin_bias, pin_turn = pins
            pinned = store.pinned.keys[:, :, :count]
            keys = torch.cat([keys, pin_turn(pinned).to(k.dtype) if pin_turn else pinned], 2)
            values, bias = torch.cat([values, store.pinned.values[:, :, :count]], 2), torch.cat([bias, pin_bias], 3)
        # A step that is not replayed is bound by Python, so a compiled kernel would only add a wait.
        backend = self.backend(self.setting.backend if self.views else "auto", q, dropout, 0)
        return backend.decode(q.squeeze(3), keys, values, bias, turn, scale).unsqueeze(3)

    def view(self, rule: Rule, rotary: Rotary | None, like: Tensor, fixed_slots: int | None = None) -> View:
        """With `fixed_slots`, the result has the same shapes at every step."""
        assert self.cache is not None
        ring = self.cache.ring(rule)
        counts = np.array([row.tokens for row in self.ledger.rows])
        slot = torch.from_numpy(ring.slots(counts - 1)).view(-1, 1, 1, 1).to(like.device)
        used = fixed_slots or min(self.longest, ring.limit)
        changing = fixed_slots is not None or not rule.is_causal_for(self.longest)
        bias = turn = None
        if changing or counts.min() < used:
            held = ring.held(counts, used)
            visible = held >= 0
            if rule.window is not None:
                visible &= (held < rule.sinks) | (held >= counts[:, None] - rule.window)
            bias = _bias(visible, like)
        if changing and rule.sinks and rotary:
            turn = self._turn(rule, min(rule.sinks, used), rotary, like)
        return View(slot, used, bias, turn)

    def _turn(self, rule: Rule, sinks: int, rotary: Rotary, like: Tensor) -> Turn:
        """Move the sinks forward to their distance from each row's query, in the rows that are past the window."""
        assert rule.window is not None
        angles = torch.zeros(self.batch, 1, sinks, len(rotary.inv_freq), dtype=torch.float64, device="cpu")
        if late := [index for index, row in enumerate(self.ledger.rows) if not rule.is_causal_for(row.tokens)]:
            sink_positions = np.array([self.ledger.rows[index].sink_positions for index in late])
            home = rotary.shift(sink_positions, np.arange(sinks))
            angles[late, 0] = home - rotary.shift(self.positions[late], rule.window + rule.sinks - 1)
        return Turn.by(angles, like)

    def _pins(self, rule: Rule, like: Tensor) -> tuple[int, Tensor, Turn | None] | None:
        """How many pinned tokens have left some row's window, which of them each row sees, and where they move to."""
        assert rule.window is not None
        left = [[at for index, at in row.pins if index < row.tokens - rule.window] for row in self.ledger.rows]
        counts = np.array([[len(positions)] for positions in left])
        if not (most := int(counts.max())):
            return None
        turn, order = None, np.arange(most)
        if self.rotary:
            home = self.rotary.shift(np.array([row + [0] * (most - len(row)) for row in left]), order)
            turn = Turn.by((home - self.rotary.shift(self.positions, rule.window - 1 + counts))[:, None], like)
        return most, _bias(order < counts, like), turn


def _bias(visible: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.where(visible, 0, -np.inf))[:, None, None].to(like.dtype).to(like.device)
