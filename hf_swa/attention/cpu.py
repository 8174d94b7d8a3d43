"""The CPU back end: PyTorch's fused kernel, whose log-sum-exp lets separate sets of keys share one softmax."""

from typing import Any

import torch
from torch import Tensor

from .portable import Portable

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _WithAnchors(torch.autograd.Function):
    """Given the joint output and log-sum-exp, the kernel's backward is exact for its share of the keys."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scores: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        out, lse = _forward(q, k, v, attn_mask=bias, scale=scale)
        joint = torch.cat([lse[:, :, None], scores.mT], 2)  # the long axis last, where softmax is vectorised
        total = joint.logsumexp(2)
        weights = (joint - total[:, :, None]).exp_().mT
        out = (weights[..., 1:] @ values.to(weights.dtype)).addcmul_(out, weights[..., :1]).to(q.dtype)
        ctx.save_for_backward(q, k, v, bias, values, out, total, weights[..., 1:])
        ctx.scale = scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, values, out, total, weights = ctx.saved_tensors
        dq, dk, dv = _backward(grad, q, k, v, out, total, 0.0, False, attn_mask=bias, scale=ctx.scale)
        grad = grad.to(weights.dtype)
        dscores = weights * (grad @ values.to(grad.dtype).mT - (grad * out).sum(-1, keepdim=True))
        dvalues = (weights.mT @ grad).sum(1, keepdim=True).to(values.dtype)
        return dq, dk, dv, None, dscores, dvalues, None


class Cpu(Portable):
    largest_block = 128

    def causal(self, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        past = k.shape[2] - q.shape[3]
        if not past or dropout or q.requires_grad or k.requires_grad or v.requires_grad:
            return super().causal(q, k, v, scale, dropout)
        old, old_lse = _forward(q.flatten(2, 3), k[:, :, :past], v[:, :, :past], scale=scale)
        new, new_lse = _forward(q.flatten(1, 2), k[:, :, past:], v[:, :, past:], is_causal=True, scale=scale)
        share = (old_lse.reshape(*q.shape[:4], 1) - new_lse.reshape(*q.shape[:4], 1)).sigmoid()
        return new.reshape(q.shape).to(share.dtype).lerp(old.reshape(q.shape).to(share.dtype), share).to(q.dtype)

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
        if dropout:
            return super().blocks(q, k, v, bias, anchors, scale, dropout)
        if anchors is None:
            return _forward(q, k, v, attn_mask=bias, scale=scale)[0]
        return _WithAnchors.apply(q, k, v, bias, *anchors, scale)
