"""The CPU back end: PyTorch's fused kernel. It has no window, so blocks of queries become heads under one mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Gradients, Softmax, join, wide_dtype
from .parts import HIDDEN, Mask
from .portable import Portable

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
LARGEST_BLOCK = 128


class _Band:
    """Between [rows, tokens, heads, ...] and [rows x KV heads, blocks, a block's queries or keys, ...]."""

    def __init__(self, q: Tensor, k: Tensor, left: int, right: int) -> None:
        (self.rows, self.length, heads, _), (_, self.total, self.groups, _) = q.shape, k.shape
        left, right = min(left, self.total - 1), min(right, self.total - 1)
        window, self.repeats = left + right + 1, heads // self.groups
        self.blocks = -(-self.length // min(max(window // 4, 32), LARGEST_BLOCK))
        self.block = -(-self.length // self.blocks)
        self.keys = -(-(self.block + window - 1) // 16) * 16  # whole vectors are faster
        self.front = left - (self.total - self.length)
        self.back = (self.blocks - 1) * self.block + self.keys - self.front - self.total
        hidden = q.new_full((self.block, self.keys), HIDDEN, dtype=wide_dtype(q))
        self.bias = (hidden.triu(window) + hidden.tril(-1)).repeat(self.repeats, 1)
        if self.front > 0 or right:  # the window reaches past the text
            absent = F.pad(hidden.new_zeros(self.total), (self.front, self.back), value=HIDDEN)
            self.bias = self.bias + absent.unfold(0, self.keys, self.block)[None, :, None]

    def fold_queries(self, x: Tensor) -> Tensor:
        if extra := self.blocks * self.block - self.length:
            x = F.pad(x, (0, 0, 0, 0, 0, extra))
        x = x.reshape(self.rows, self.blocks, self.block, self.groups, self.repeats, -1).permute(0, 3, 1, 4, 2, 5)
        return x.reshape(self.rows * self.groups, self.blocks, self.repeats * self.block, -1)

    def unfold_queries(self, x: Tensor) -> Tensor:
        x = x.reshape(self.rows, self.groups, self.blocks, self.repeats, self.block, -1).permute(0, 2, 4, 1, 3, 5)
        return x.reshape(self.rows, self.blocks * self.block, self.groups * self.repeats, -1)[:, : self.length]

    def fold_keys(self, x: Tensor) -> Tensor:
        x = F.pad(x.transpose(1, 2), (0, 0, self.front, self.back)).contiguous()
        return x.flatten(0, 1).unfold(1, self.keys, self.block).mT

    def sum_keys(self, x: Tensor) -> Tensor:
        """The blocks overlap, so each key's gradient is the sum of several."""
        shares = x.split(self.block, 2)
        wide = wide_dtype(x)
        total = x.new_zeros(len(x), self.blocks + len(shares) - 1, self.block, x.shape[3], dtype=wide)
        for shift, share in enumerate(shares):
            total[:, shift : shift + self.blocks, : share.shape[2]] += share
        total = F.pad(total.view(self.rows, self.groups, -1, x.shape[3]), (0, 0, -self.front, 0))
        return total[:, :, : self.total].transpose(1, 2).to(x.dtype)


def _sets(q: Tensor, k: Tensor, mask: Mask) -> list[tuple[slice, bool]]:
    """The kernel's causal mask starts at the first key, so earlier keys are a set of their own."""
    if (past := k.shape[1] - q.shape[1]) and mask.right == 0:
        return [(slice(past, None), True), (slice(past), False)]
    return [(slice(None), mask.right == 0)]


def _bias(mask: Mask, q: Tensor) -> Tensor | None:
    return None if mask.bias is None else mask.bias.to(wide_dtype(q))


class Cpu(Portable):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, softmax: Softmax) -> tuple[Tensor, Tensor]:
        if mask.left is not None:
            band = _Band(q, k, mask.left, mask.right or 0)
            inputs = band.fold_queries(q), band.fold_keys(k), band.fold_keys(v)
            out, lse = _forward(*inputs, attn_mask=band.bias, scale=softmax.scale)
            return band.unfold_queries(out), band.unfold_queries(lse)[..., 0]
        results = []
        for keys, is_causal in _sets(q, k, mask):
            qs, ks, vs = (x.transpose(1, 2) for x in (q, k[:, keys], v[:, keys]))
            out, lse = _forward(qs, ks, vs, 0.0, is_causal, attn_mask=_bias(mask, q), scale=softmax.scale)
            results.append((out.transpose(1, 2), lse.transpose(1, 2)))
        if len(results) > 1:
            join(*results[0], *results[1])
        return results[0]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, softmax: Softmax
    ) -> Gradients:
        if mask.left is not None:
            band = _Band(q, k, mask.left, mask.right or 0)
            grad, q, out, lse = map(band.fold_queries, (grad, q, out, lse[..., None]))
            inputs = grad, q, band.fold_keys(k), band.fold_keys(v), out, lse[..., 0]
            dq, dk, dv = _backward(*inputs, 0.0, False, attn_mask=band.bias, scale=softmax.scale)
            return band.unfold_queries(dq), band.sum_keys(dk), band.sum_keys(dv)
        results = []
        for keys, is_causal in _sets(q, k, mask):
            saved = (x.transpose(1, 2) for x in (grad, q, k[:, keys], v[:, keys], out, lse))
            shares = _backward(*saved, 0.0, is_causal, attn_mask=_bias(mask, q), scale=softmax.scale)
            results.append([x.transpose(1, 2) for x in shares])
        dq, dk, dv = results[0]
        for more, earlier_dk, earlier_dv in results[1:]:
            dq, dk, dv = dq + more, torch.cat([earlier_dk, dk], 1), torch.cat([earlier_dv, dv], 1)
        return dq, dk, dv
