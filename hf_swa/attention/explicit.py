"""The back end for what the fused kernels lack, such as soft-capping. It forms the scores of each block of queries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import capped
from .portable import Portable


class Explicit(Portable):
    largest_block = 256

    def __init__(self, softcap: float | None) -> None:
        self.softcap = softcap

    def causal(self, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        outs, seen = [], k.shape[2] - q.shape[3]
        for block in q.split(self.largest_block, 3):
            count = block.shape[3]
            bias = q.new_full((count, seen + count), -torch.inf).triu(seen + 1).repeat(q.shape[2], 1)
            seen += count
            out = self.blocks(block.flatten(2, 3), k[:, :, :seen], v[:, :, :seen], bias, None, scale, dropout)
            outs.append(out.unflatten(2, (-1, count)))
        return torch.cat(outs, 3)

    def blocks(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        anchors: tuple[Tensor, Tensor] | None,
        scale: float,
        dropout: float,
    ) -> Tensor:
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = capped((q.to(wide) * scale) @ k.to(wide).mT, self.softcap)
        scores = scores if bias is None else scores + bias
        weights = F.dropout((torch.cat([scores, anchors[0]], -1) if anchors else scores).softmax(-1), dropout).to(
            q.dtype
        )
        out = weights[..., : k.shape[2]] @ v
        return out + weights[..., k.shape[2] :] @ anchors[1] if anchors else out

    def one_token(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        return self.blocks(q, k, v, bias, None, scale, 0.0)
