"""The default on CUDA: PyTorch's own flash kernel, which has a window, grouped queries and packed sequences."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from .base import Gradients, Softmax, join
from .parts import Mask
from .portable import Portable

# The operators beneath `varlen_attn`, which takes grouped queries only from torch 2.13 on, and no joint log-sum-exp.
_forward = torch.ops.aten._flash_attention_forward.default
_backward = torch.ops.aten._flash_attention_backward.default
DTYPES = (torch.float16, torch.bfloat16)
# cuDNN builds a kernel for each new shape, which smaller calls would not earn back.
CUDNN_QUERIES, CUDNN_KEYS = 1024, 8192


@functools.cache
def runs_on(device: torch.device) -> bool:
    is_built = device.type == "cuda" and not torch.version.hip and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def applies(device: torch.device, dtype: torch.dtype, width: int, dropout: float) -> bool:
    """Some cards have too little shared memory for the backward pass of the widest heads."""
    fits = width % 8 == 0 and (width <= 192 or (width == 256 and not dropout))
    return fits and dtype in DTYPES and dropout < 1 and runs_on(device)


def _prefers_cudnn(*inputs: Tensor) -> bool:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    return torch._fused_sdp_choice(q, k, v, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION.value


def _cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, is_causal, scale=scale)
    return out.transpose(1, 2), lse.reshape(out.shape[:3]).transpose(1, 2)


def _arguments(q: Tensor, k: Tensor, mask: Mask, softmax: Softmax) -> tuple[tuple[Any, ...], dict[str, Any]]:
    sizes: tuple[Any, ...] = None, None, q.shape[1], k.shape[1]
    if packing := mask.packing:  # told of single queries, the kernel would lay its log-sum-exp out otherwise
        sizes = packing.queries, packing.keys, max(packing.most_queries, 2), packing.most_keys
    left, right = (-1 if reach is None else min(reach, 2**31 - 1) for reach in (mask.left, mask.right))
    options = {"scale": softmax.scale, "window_size_left": left, "window_size_right": right}
    return (*sizes, softmax.dropout, (left, right) == (-1, 0)), options


def _prepared(mask: Mask, *tensors: Tensor) -> list[Tensor]:
    dense = [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]
    return [x[0] for x in dense] if mask.packing else dense


class Flash(Portable):
    packs = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, softmax: Softmax) -> tuple[Tensor, Tensor]:
        if mask.bias is not None:
            return super().forward(q, k, v, mask, softmax)
        is_causal = mask.left is None and mask.right == 0 and not (mask.packing or softmax.dropout)
        if is_causal and k.shape[1] >= CUDNN_KEYS and q.shape[1] >= CUDNN_QUERIES and _prefers_cudnn(q, k, v):
            if q.shape[1] == k.shape[1]:
                return _cudnn(q, k, v, True, softmax.scale)
            if tiled := (k.shape[1] - q.shape[1]) // CUDNN_KEYS * CUDNN_KEYS:
                return self._after_a_long_past(q, k, v, tiled, mask, softmax)
        sizes, options = _arguments(q, k, mask, softmax)
        out, lse, state, *_ = _forward(*_prepared(mask, q, k, v), *sizes, False, **options)
        if softmax.dropout:
            softmax.states.append(state.view(torch.int64))
        return (out[None], lse.T[None]) if mask.packing else (out, lse.transpose(1, 2))

    def _after_a_long_past(
        self, q: Tensor, k: Tensor, v: Tensor, tiled: int, mask: Mask, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        """cuDNN has no causal mask that ends at the last key. It takes the first `tiled` keys, in one shape."""
        length = q.shape[1]
        out, lse = self.forward(q, k[:, tiled:], v[:, tiled:], mask, softmax)
        wide, padded = out.float(), F.pad(q, (0, 0, 0, 0, 0, -length % CUDNN_QUERIES)).contiguous()
        for tiles in zip(k[:, :tiled].split(CUDNN_KEYS, 1), v[:, :tiled].split(CUDNN_KEYS, 1), strict=True):
            keys, values = (x.clone(memory_format=torch.contiguous_format) for x in tiles)  # strides count too
            more, more_lse = _cudnn(padded, keys, values, False, softmax.scale)
            join(wide, lse, more[:, :length], more_lse[:, :length])
        return wide.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, softmax: Softmax
    ) -> Gradients:
        if mask.bias is not None:
            return super().backward(grad, q, k, v, out, lse, mask, softmax)
        sizes, options = _arguments(q, k, mask, softmax)
        state = (softmax.states.pop(0) if softmax.dropout else q.new_empty(2, dtype=torch.int64)).view(torch.uint64)
        inputs = _prepared(mask, grad, q, k, v, out, lse.transpose(1, 2).contiguous())
        dq, dk, dv = _backward(*inputs, *sizes, state, state[0], **options)
        return (dq[None], dk[None], dv[None]) if mask.packing else (dq, dk, dv)

    def decode(
        self, q: Tensor, entries: Tensor, where: list[Tensor], sizes: list[int], scale: float, *unused: Any
    ) -> Tensor:
        """Each (row, KV head) is a sequence of its own length, whether the head is full or windowed."""
        (starts, lengths, numbers), (batch, _, _, width) = where, q.shape
        q = q.reshape(len(lengths), -1, width)
        is_alone = q.shape[1] == 1  # the kernel shares long keys out over the card only for grouped queries
        inputs = q.repeat(1, 2, 1) if is_alone else q, entries[::2], entries[1::2]
        out = _forward(*inputs, numbers, starts, 1, sizes[0], 0.0, False, False, scale=scale, seqused_k=lengths)[0]
        return (out[:, 0] if is_alone else out).reshape(batch, 1, -1, width)
