"""What the back ends have in common: joining sets of keys in one softmax through their log-sum-exp.

Queries, keys, values and outputs are [rows, tokens, heads, width], and the log-sum-exp is [rows, tokens, heads].
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..models.rotary import Rotation
from .parts import Mask, Part

Gradients = tuple[Tensor, Tensor, Tensor]


def wide_dtype(x: Tensor) -> torch.dtype:
    """For scores and sums: at least float32."""
    return torch.promote_types(x.dtype, torch.float32)


@dataclass
class Softmax:
    """For one pass, forward or backward. Both make the same kernel calls in the same order, and so drop alike."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0  # of the next block whose weights we drop ourselves
    states: list[Tensor] = field(default_factory=list)  # of the kernels that draw their own numbers


class Backend(ABC):
    packs = False  # whether its kernels take several sequences in one row

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, softmax: Softmax
    ) -> Gradients:
        """Given the output and log-sum-exp over more keys than these, it is exact for their share."""

    @abstractmethod
    def decode(
        self,
        q: Tensor,
        entries: Tensor,
        where: list[Tensor],
        sizes: list[int],
        scale: float,
        softcap: float | None,
        sink_logits: Tensor | None,
    ) -> Tensor:
        """One token, from [batch, heads, 1, width] to [batch, 1, heads, width], over a layer's cached entries.

        Row `2 * n` of `entries`, [rows, 1, width], is a key, and the next row is its value. If the back end packs,
        `where` is the first entry and the number of entries of each (row, KV head), and `sizes` bounds that number.
        Otherwise each group of heads is a block [batch, heads, slots] of entries: `sizes` has its first entry, heads
        and slots, and `where` its bias [batch, 1, 1, slots used], with no rows if it hides none, followed by the order
        of the heads and its inverse if the groups interleave. Only the second kind takes the last two arguments.
        """

    def part(self, part: Part, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """`q` is the part's queries, and `k` and `v` are all columns."""
        out, lse = self.forward(q, k[part.keys], v[part.keys], part.mask, softmax)
        for queries, keys, mask, query_rotation, key_rotation in part.anchors:
            inputs = rotated(q[:, queries], query_rotation), rotated(k[keys], key_rotation), v[keys]
            join(out[:, queries], lse[:, queries], *self.forward(*inputs, mask, softmax))
        return out, lse

    def part_backward(self, part: Part, saved: tuple[Tensor, ...], dk: Tensor, dv: Tensor, softmax: Softmax) -> Tensor:
        """Returns the gradient of the part's queries, and adds to those of all keys and values."""
        grad, q, k, v, out, lse = saved
        dq, *shares = self.backward(grad, q, k[part.keys], v[part.keys], out, lse, part.mask, softmax)
        dk[part.keys] += shares[0]
        dv[part.keys] += shares[1]
        for queries, keys, mask, query_rotation, key_rotation in part.anchors:
            inputs = rotated(q[:, queries], query_rotation), rotated(k[keys], key_rotation), v[keys]
            more = self.backward(grad[:, queries], *inputs, out[:, queries], lse[:, queries], mask, softmax)
            dq[:, queries] += rotated(more[0], query_rotation and query_rotation.inverse())
            dk[keys] += rotated(more[1], key_rotation and key_rotation.inverse())
            dv[keys] += more[2]
        return dq


def rotated(x: Tensor, rotation: Rotation | None) -> Tensor:
    return rotation.apply(x) if rotation else x


def join(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
    """Add another set of keys, in place. Both shares stay in float32, as the smaller may carry most of the output."""
    lead = (lse - other_lse).unsqueeze(-1)
    out.mul_(lead.sigmoid()).addcmul_(other, (-lead).sigmoid())
    lse.copy_(torch.logaddexp(lse, other_lse))
