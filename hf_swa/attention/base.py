"""What the attention back ends have in common.

Shapes: queries and outputs are [rows, KV heads, query heads of each, tokens, width]; keys and values are
[rows, KV heads, tokens, width].
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..pattern import Rule
from ..rotary import Turn


class Sinks(NamedTuple):
    """The sinks, as the queries past the first `window + sinks` tokens see them."""

    keys: Tensor
    values: Tensor
    turn: Turn | None  # [rows, 1, 1, those queries, width]: moves them to the edge of the cache

    def scores(self, q: Tensor, scale: float) -> Tensor:
        q = self.turn(q) if self.turn else q.to(torch.promote_types(q.dtype, torch.float32))
        return torch.einsum("bgrtd,bgsd->bgrts", q, self.keys.to(q.dtype) * scale)


class Backend(Protocol):
    """Attention for rows of equal length, each within one document and free of padding."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, rule: Rule, start: int, sinks: Sinks | None, scale: float, dropout: float
    ) -> Tensor:
        """`q` begins at token `start`. `k` and `v` hold the sinks, then every later token that `q` can see."""

    def decode(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, turn: Turn | None, scale: float) -> Tensor:
        """One token, `q` [rows, KV heads, query heads of each, width], against slots of the cache.

        `bias` [rows, 1, 1, slots] hides slots; `turn` [rows, 1, sinks, width] moves the keys in the first slots.
        """
