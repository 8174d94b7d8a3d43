"""The back end for any device and dtype, with dropout: PyTorch's SDPA on blocks of queries."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from ..pattern import Rule
from ..rotary import Turn
from .base import Anchors


def band_bias(block: int, keys: int, window: int, repeats: int, like: Tensor) -> Tensor:
    """[repeats * block, keys]: 0 where a block's query sees a key, else -inf."""
    bias = like.new_full((block, keys + 1), -torch.inf)
    bias[:, :window] = 0
    # Reading rows one element short moves each row's band one key to the right.
    return bias.flatten()[: block * keys].view(block, -1).repeat(repeats, 1)


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, mask: Tensor | None = None) -> Tensor:
    """Attention under `mask`, or causal attention if there is none."""
    groups, repeats = q.shape[1:3]
    grouped = repeats > 1 and q.device.type == "cpu"
    if repeats > 1 and not grouped:  # elsewhere, some fused kernels refuse grouped queries
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    out = F.scaled_dot_product_attention(
        q.flatten(1, 2), k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return out.unflatten(1, (groups, repeats))


class Portable:
    """Attention for rows of equal length, each within one document and free of padding. The others build on it."""

    largest_block = 1024
    softcap: float | None = None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rule: Rule,
        start: int,
        anchors: list[Anchors],
        scale: float,
        dropout: float,
    ) -> Tensor:
        """`q` begins at token `start`. `k` and `v` hold the sinks, then every later token in the windows of `q`."""
        length = q.shape[3]
        early = rule.early_queries(start, length)
        if rule.window is None or early == length:
            return self.causal(q, k, v, scale, dropout)
        seen = length - early + rule.window - 1
        out = self.band(q[:, :, :, early:], k[:, :, -seen:], v[:, :, -seen:], rule.window, anchors, scale, dropout)
        if early:
            head = self.causal(q[:, :, :, :early], k[:, :, : start + early], v[:, :, : start + early], scale, dropout)
            out = torch.cat([head, out], 3)
        return out

    def causal(self, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        """Full attention of the last tokens of `k`."""
        if q.shape[3] == k.shape[2]:
            return sdpa(q, k, v, scale, dropout)
        mask = causal_lower_right(1, 1)  # given the real lengths, the constructor would allocate their product
        mask.seq_len_q, mask.seq_len_kv = q.shape[3], k.shape[2]
        return sdpa(q, k, v, scale, dropout, mask)

    def band(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int,
        anchors: list[Anchors],
        scale: float,
        dropout: float,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """Every query sees a whole window, less the `hidden` keys.

        Blocks of queries become heads, so one call and one small mask serve all.
        """
        rows, groups, repeats, length, _ = q.shape
        blocks = -(-length // min(max(window // 4, 32), self.largest_block))
        block = -(-length // blocks)
        spare = -(block + window - 1) % 16  # hidden keys that round a block's up to whole vectors, which is faster
        keys = block + window - 1 + spare

        def padded(x: Tensor, extra: int = 0) -> Tensor:
            extra += blocks * block - length
            return F.pad(x, (0, 0, 0, extra)) if extra else x

        def fold(x: Tensor) -> Tensor:
            x = padded(x).unflatten(3, (blocks, block)).transpose(2, 3)
            return x.reshape(rows * groups, blocks, repeats * block, -1)

        k, v = (padded(x, spare).flatten(0, 1).unfold(1, keys, block).mT for x in (k, v))
        bias, scored = band_bias(block, keys, window, repeats, q), None
        if hidden is not None:  # finite, as it may hide a whole window
            absent = padded(hidden[:, None], spare).unfold(0, keys, block)
            bias = torch.where(absent, bias.clamp(max=torch.finfo(q.dtype).min / 2), bias)[None]
        if anchors:
            scores = torch.cat([each.scores(q, scale, self.softcap) for each in anchors], -1)
            scored = fold(scores), torch.cat([each.values for each in anchors], 2).flatten(0, 1)[:, None]
        out = self.blocks(fold(q), k, v, bias, scored, scale, dropout)
        out = out.unflatten(2, (repeats, block)).transpose(1, 2)
        return out.reshape(rows, groups, repeats, blocks * block, -1)[:, :, :, :length]

    def blocks(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor,
        anchors: tuple[Tensor, Tensor] | None,
        scale: float,
        dropout: float,
    ) -> Tensor:
        """One softmax over the window and the anchors, which come as (scores, values).

        SDPA takes no ready scores, so they ride in extra channels of the query, each picked out by a one-hot key.
        """
        width = q.shape[-1]
        if anchors:
            anchor_scores, anchor_values = anchors
            count = anchor_scores.shape[-1]
            extra = count + -count % 8  # fused kernels want widths in multiples of 8
            picks = F.pad(torch.eye(count, extra, dtype=q.dtype, device=q.device) / scale, (width, 0))
            q = torch.cat([q, F.pad(anchor_scores.to(q.dtype), (0, extra - count))], -1)
            k = torch.cat([picks.expand(*k.shape[:2], -1, -1), F.pad(k, (0, extra))], 2)
            v = F.pad(torch.cat([anchor_values.expand(*v.shape[:2], -1, -1), v], 2), (0, extra))
            bias = F.pad(bias, (count, 0))
        out = F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous(), bias, dropout, scale=scale)
        return out[..., :width]

    def decode(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, turn: Turn | None, scale: float) -> Tensor:
        """One token, `q` [rows, KV heads, query heads of each, width], against slots of the cache.

        `bias` [rows, 1, 1, slots] hides slots; `turn` [rows, 1, sinks, width] moves the keys in the first slots.
        """
        if turn is None:
            return self.one_token(q, k, v, bias, scale)
        # Turning the sinks in place for this one call saves copying the window.
        sinks = k[:, :, : turn.cos.shape[2]]
        original = sinks.clone()
        sinks.copy_(turn(original))
        out = self.one_token(q, k, v, bias, scale)
        sinks.copy_(original)
        return out

    def one_token(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
