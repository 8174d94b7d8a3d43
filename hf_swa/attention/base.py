"""What the attention back ends have in common.

Shapes: queries and outputs are [rows, KV heads, query heads of each, tokens, width]; keys and values are
[rows, KV heads, tokens, width].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..rotary import Turn


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return (scores / softcap).tanh() * softcap if softcap else scores


class Anchors(NamedTuple):
    """Keys that the queries past the first `window + sinks` tokens see beyond their window: sinks, or pinned tokens."""

    keys: Tensor
    values: Tensor
    turn: Turn | None  # [rows, 1, 1, those queries, width]: moves them to their distance from these keys
    bias: Tensor | None = None  # [those queries, keys]

    def scores(self, q: Tensor, scale: float, softcap: float | None) -> Tensor:
        q = self.turn(q) if self.turn else q.to(torch.promote_types(q.dtype, torch.float32))
        scores = capped(torch.einsum("bgrtd,bgsd->bgrts", q, self.keys.to(q.dtype) * scale), softcap)
        return scores if self.bias is None else scores + self.bias
