"""Attention over a rounded head's packed entries, [batch, heads, slots, 2, bytes], unpacked a block at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Backend, Softmax, join, wide_dtype
from .parts import HIDDEN, Mask
from .portable import Portable, capped
from .rounding import Codes, from_codes, to_codes, unpack

NUMBERS = {"cpu": 2**21}  # unpacked at once
MOST_NUMBERS = 2**25
FEWEST_SLOTS = 64
KEYS, VALUES = ((..., side, slice(None)) for side in range(2))


def _block_slots(entries: Tensor, width: int) -> int:
    numbers = NUMBERS.get(entries.device.type, MOST_NUMBERS)
    return max(numbers // (entries.shape[0] * entries.shape[1] * 2 * width), FEWEST_SLOTS)


def join_past(
    backend: Backend, q: Tensor, entries: Tensor, kv_dtype: str, softmax: Softmax, own: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Add entries that every query sees to the output and log-sum-exp over their `own` call's keys."""
    out, lse = (x.to(wide_dtype(q), copy=True) for x in own)
    for block in entries.split(_block_slots(entries, q.shape[3]), 2):
        k, v = unpack(block, kv_dtype, q.dtype).transpose(1, 2).unbind(3)
        join(out, lse, *backend.forward(q, k, v, Mask(), softmax))
    return out.to(q.dtype), lse


class Packed(Portable):
    """Decoding, on any device. The query is turned to the codes' axes, so scales and zero points act on sums."""

    def __init__(self, kv_dtype: str) -> None:
        self.kv_dtype = kv_dtype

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
        (first, heads, slots), (bias,), (batch, _, _, width) = sizes, where, q.shape
        held = entries[2 * first : 2 * (first + batch * heads * slots)].view(batch, heads, slots, 2, -1)
        turned = to_codes(q.reshape(batch, heads, -1, width).to(wide_dtype(q)) * scale, self.kv_dtype)
        size, used, outs, totals = _block_slots(held, width), bias.shape[3], [], []
        for start in range(0, used, size):
            seen = slice(start, min(start + size, used))
            codes = Codes.read(held[:, :, seen], self.kv_dtype)
            scales = codes.scale.permute(3, 0, 1, 4, 2)  # [keys and values, batch, heads, 1, slots]
            zeros = None if codes.zero is None else codes.zero.permute(3, 0, 1, 4, 2)
            scores = turned @ codes.numbers(turned.dtype, KEYS).mT
            if zeros is not None:
                scores.addcmul_(turned.sum(-1, keepdim=True), zeros[0], value=-1)
            scores = capped(scores.mul_(scales[0]), softcap)
            if len(bias):  # finite, as it may hide a whole block
                scores.add_(bias[..., seen]).clamp_(min=HIDDEN)
            weights = scores.softmax(-1)
            if size < used or sink_logits is not None:
                totals.append(scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log_())
            outs.append(weights.mul_(scales[1]) @ codes.numbers(turned.dtype, VALUES))
            if zeros is not None:
                outs[-1].sub_(weights.mul_(zeros[1]).sum(-1, keepdim=True))
        out = outs[0]
        if totals:
            if sink_logits is not None:
                totals.append(sink_logits.reshape(heads, -1, 1).to(out.dtype).expand_as(totals[0]))
            out = (torch.stack(outs) * torch.stack(totals).softmax(0)[: len(outs)]).sum(0)
        return from_codes(out, self.kv_dtype).to(q.dtype).view(batch, 1, -1, width)
