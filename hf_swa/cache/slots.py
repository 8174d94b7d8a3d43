"""Which slot of a head's storage holds which token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.pattern import Rule

NOWHERE = -(2**40)  # as a token, padding; as a slot, none. It stays negative whatever is added
NO_WINDOW = 2**60


class Capacity(NamedTuple):
    """What each row of a cache has space for."""

    tokens: int = 0
    pins: int = 0
    room: int = 0  # tokens that have left the window and are kept for rolling back


class Slots(NamedTuple):
    """The sinks, a ring of exactly one window, copies of the pinned tokens, and the tokens that left the ring last.

    So the keys that a query sees are always the first slots, and a kernel needs only their number. A full head is
    a ring that never comes round.
    """

    sinks: int
    window: int
    main: int  # slots for the sinks and the ring
    pins: int
    room: int  # none until the ring may come round

    @classmethod
    def of(cls, rule: Rule, capacity: Capacity) -> "Slots":
        window, pins = min(rule.window or NO_WINDOW, NO_WINDOW), capacity.pins if rule.pins else 0
        if rule.window is None or capacity.tokens <= rule.sinks + window:
            return cls(rule.sinks, window, capacity.tokens, pins, 0)
        return cls(rule.sinks, window, rule.sinks + window, pins, capacity.room)

    @property
    def size(self) -> int:
        return self.main + self.pins + self.room

    def ring(self, tokens: Tensor) -> Tensor:
        """Where tokens are first written."""
        return torch.minimum(tokens, (tokens - self.sinks) % self.window + self.sinks) if self.room else tokens

    def spare(self, tokens: Tensor) -> Tensor:
        """Where they go when they leave the ring."""
        return tokens % self.room + (self.main + self.pins)

    def holding(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Where the tokens are in rows that have seen `counts`."""
        if not self.room:
            return tokens
        beyond = (counts - self.window - tokens) * (tokens >= self.sinks)
        return torch.where(beyond > 0, self.spare(tokens), self.ring(tokens)).masked_fill(beyond > self.room, NOWHERE)

    def moves(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """From which slots to which the tokens go that leave the ring, or return to it, as the counts change."""
        tokens = torch.maximum(before, after) - self.window - torch.arange(1, self.room + 1, device=before.device)
        tokens = tokens.masked_fill((tokens < self.sinks) | (tokens >= torch.minimum(before, after)), NOWHERE)
        return self.holding(tokens, before), self.holding(tokens, after)
