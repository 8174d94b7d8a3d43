"""The back end for any device and dtype, and for soft-capping. It forms the scores of a block of queries at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Backend, Gradients, Softmax, wide_dtype
from .parts import HIDDEN, Mask

SCORES = {"cpu": 2**20}  # in a block, so that it stays in the cache ...
MOST_SCORES = 2**26  # ... or elsewhere keeps the device busy


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def _wide(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x))


def _grouped(x: Tensor, groups: int) -> Tensor:
    """From [rows, tokens, heads, ...] to [rows, KV heads, tokens x query heads of each, ...]."""
    return x.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)


def _ungrouped(x: Tensor, tokens: int) -> Tensor:
    return x.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)


def _blocks(q: Tensor, keys: int, mask: Mask) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys that any of them sees, and the bias between them."""
    rows, length, heads, _ = q.shape
    left, right = (keys if reach is None else min(reach, keys) for reach in (mask.left, mask.right))
    fits = SCORES.get(q.device.type, MOST_SCORES) // (rows * heads)
    size = max(min(fits // min(left + right + 1, keys), int(fits**0.5) if left < keys else length), 32)
    is_open = mask.left is None and mask.right is None
    for first in range(0, length, size):
        stop, own = min(first + size, length), first + keys - length
        if is_open:
            yield slice(first, stop), slice(None), None if mask.bias is None else mask.bias[first:stop]
            continue
        low, high = max(own - left, 0), min(own + stop - first + right, keys)
        hidden = q.new_full((stop - first, high - low), HIDDEN, dtype=torch.float32)
        yield (
            slice(first, stop),
            slice(low, high),
            hidden.triu(own - low + right + 1) + hidden.tril(own - low - left - 1),
        )


def _biased(scores: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        scores.unflatten(2, (len(bias), -1)).add_(bias[:, None])
    return scores


def _kept(weights: Tensor, softmax: Softmax) -> Tensor:
    """Dropout's factor for each weight."""
    softmax.seed += 1
    generator, share = torch.Generator(weights.device).manual_seed(softmax.seed), 1 - softmax.dropout
    return weights.new_empty(weights.shape).bernoulli_(share, generator=generator).div_(share or 1)


class Portable(Backend):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, softmax: Softmax) -> tuple[Tensor, Tensor]:
        k, v = _wide(k).transpose(1, 2), v.transpose(1, 2)
        out, lse = q.new_empty(q.shape), k.new_empty(q.shape[:3])
        for queries, keys, bias in _blocks(q, k.shape[2], mask):
            scores = _grouped(_wide(q[:, queries]) * softmax.scale, k.shape[1]) @ k[:, :, keys].mT
            scores, count = _biased(capped(scores, softmax.softcap), bias), queries.stop - queries.start
            weights = scores.softmax(-1)
            lse[:, queries] = _ungrouped(scores.amax(-1) - weights.amax(-1).log(), count)
            if softmax.dropout:
                weights *= _kept(weights, softmax)
            out[:, queries] = _ungrouped(weights.to(v.dtype) @ v[:, :, keys], count)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, softmax: Softmax
    ) -> Gradients:
        k, v = (_wide(x).transpose(1, 2) for x in (k, v))
        dq, dk, dv = q.new_empty(q.shape), torch.zeros_like(k), torch.zeros_like(v)
        for queries, keys, bias in _blocks(q, k.shape[2], mask):
            qs, grads, outs, total = (_grouped(_wide(x[:, queries]), k.shape[1]) for x in (q, grad, out, lse))
            qs = qs * softmax.scale
            scores = capped(qs @ k[:, :, keys].mT, softmax.softcap)
            slope = 1 - (scores / softmax.softcap).square_() if softmax.softcap else None
            weights = _biased(scores, bias).sub_(total[..., None]).exp_()
            dscores, used = grads @ v[:, :, keys].mT, weights
            if softmax.dropout:
                kept = _kept(weights, softmax)
                dscores, used = dscores.mul_(kept), kept.mul_(weights)
            dscores.sub_((grads * outs).sum(-1, keepdim=True)).mul_(weights)
            dscores = dscores if slope is None else dscores.mul_(slope)
            dq[:, queries] = _ungrouped(dscores @ k[:, :, keys], queries.stop - queries.start) * softmax.scale
            dk[:, :, keys] += dscores.mT @ qs
            dv[:, :, keys] += used.mT @ grads
        return dq, dk.transpose(1, 2).to(q.dtype), dv.transpose(1, 2).to(q.dtype)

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
        batch, _, _, width = q.shape
        if len(sizes) == 3:
            q = q.reshape(batch, sizes[1], -1, width)
            return _one_token(q, entries, where[0], sizes, scale, softcap, sink_logits).reshape(batch, 1, -1, width)
        heads, order = sizes[1::3], where[len(sizes) // 3 :]

        def grouped(x: Tensor) -> Sequence[Tensor]:
            x = x.reshape(x.shape[0], sum(heads), -1, x.shape[-1])
            return (x.index_select(1, order[0]) if order else x).split_with_sizes(heads, 1)

        logits = [None] * len(heads) if sink_logits is None else grouped(sink_logits[None, :, None])
        outs = [
            _one_token(group, entries, where[n], sizes[3 * n : 3 * n + 3], scale, softcap, logits[n])
            for n, group in enumerate(grouped(q))
        ]
        out = torch.cat(outs, 1)
        return (out.index_select(1, order[1]) if order else out).view(batch, 1, -1, width)


def _one_token(
    q: Tensor,
    entries: Tensor,
    bias: Tensor,
    block: list[int],
    scale: float,
    softcap: float | None,
    logits: Tensor | None,
) -> Tensor:
    """The query heads of a KV head are the queries of one small attention."""
    first, heads, slots = block
    (batch, _, _, width), (biased, _, _, used) = q.shape, bias.shape
    shape, strides = (batch, heads, used, width), (2 * heads * slots * width, 2 * slots * width, 2 * width, 1)
    offset = entries.storage_offset() + 2 * first * width
    k, v = entries.as_strided(shape, strides, offset), entries.as_strided(shape, strides, offset + width)
    if not softcap and logits is None:
        return F.scaled_dot_product_attention(q, k, v, bias if biased else None, scale=scale)
    scores = capped((_wide(q) * scale) @ _wide(k).mT, softcap)
    scores = scores + bias if biased else scores
    if logits is not None:
        scores = torch.cat([scores, logits.reshape(1, heads, -1, 1).expand(batch, -1, -1, -1)], -1)
    return scores.softmax(-1)[..., :used].to(v.dtype) @ v
