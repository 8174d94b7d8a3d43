"""Rounding a head's key or value to a few bits, in the arithmetic of vLLM's `*_per_token_head` cache formats.

A packed vector is bytes: its codes, then a float32 scale. int4 codes a rotation of the vector, two channels to a byte
with the even one low, and has its zero point in the scale's last four bits.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.rounding import SCALE_BYTES, vector_bytes
from .base import wide_dtype

SIGNS_SEED = 0x9E3779B9  # vLLM's
LEAST_SCALE = 1e-6
SYMMETRIC = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}  # the codes' type, and the highest


@functools.cache
def _rotation(width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """int4's matrix and its inverse: random signs, then a Hadamard transform, in blocks of a power of two.

    Its even outputs come first, as they are the low halves of the bytes.
    """
    block, generator = width & -width, torch.Generator().manual_seed(SIGNS_SEED)
    signs = torch.full((block, 1), 0.5, dtype=torch.float32, device="cpu").bernoulli(generator=generator) * 2 - 1
    pair, hadamard = signs.new_tensor([[1, 1], [1, -1]]), signs.new_ones(1, 1)
    while len(hadamard) < block:
        hadamard = torch.kron(pair, hadamard)
    matrix = torch.block_diag(*[signs * hadamard] * (width // block)).to(device, dtype)
    matrix = torch.cat([matrix[:, ::2], matrix[:, 1::2]], 1)
    return matrix, (matrix.T / block).contiguous()


def _pack(x: Tensor, kv_dtype: str) -> Tensor:
    codes, scale = _int4(x) if kv_dtype == "int4" else _symmetric(x.float(), *SYMMETRIC[kv_dtype])
    return torch.cat([codes.view(torch.uint8), scale.contiguous().view(torch.uint8)], -1)


def _symmetric(x: Tensor, dtype: torch.dtype, highest: float) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).div_(highest).clamp_(min=LEAST_SCALE)
    x = x * scale.reciprocal()
    if not dtype.is_floating_point:  # halves go away from zero, as the cast truncates
        x.add_(x.sign(), alpha=0.5)
    return x.clamp_(-highest, highest).to(dtype), scale


def _int4(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(x)
    x = (x.to(wide) @ _rotation(x.shape[-1], wide, x.device)[0]).to(x.dtype).float()
    below, above = x.amin(-1, keepdim=True).neg_().relu_(), x.amax(-1, keepdim=True).relu_()
    scale = above.add_(below).div_(15).clamp_(min=LEAST_SCALE)
    zero = below.div_(scale).add_(0.5).int()
    low, high = x.mul_(scale.reciprocal()).add_(zero).add_(0.5).clamp_(0, 15).to(torch.uint8).chunk(2, -1)
    return low.add(high, alpha=16), scale.view(torch.int32) & -16 | zero


class Codes(NamedTuple):
    """On the codes' axes, a vector is `(numbers() - zero) * scale`."""

    pieces: list[Tensor]  # of the channels, still in a narrow type
    scale: Tensor  # [..., 1]
    zero: Tensor | None = None

    @classmethod
    def read(cls, packed: Tensor, kv_dtype: str) -> "Codes":
        """Whole rows are converted, and the scale's bytes then cut off, as that is faster."""
        words = packed if packed.shape[-1] % SCALE_BYTES == 0 else packed[..., -SCALE_BYTES:].clone()
        bits, codes = words.view(torch.int32)[..., -1:].contiguous(), slice(-SCALE_BYTES)
        if kv_dtype == "int8":
            return cls([packed.view(torch.int8)[..., codes]], bits.view(torch.float32))
        if kv_dtype == "fp8":  # as the bits of a float16 that is 256 times smaller, since a CPU casts fp8 one at a time
            halves = packed.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
            return cls([halves.view(torch.float16)[..., codes]], bits.view(torch.float32) * 256)
        nibbles = [(packed & 15)[..., codes], (packed >> 4)[..., codes]]
        return cls(nibbles, (bits & -16).view(torch.float32), (bits & 15).float())

    def numbers(self, dtype: torch.dtype, at: Any = ...) -> Tensor:
        """[..., width], of the vectors that `at` selects."""
        pieces = [piece[at] for piece in self.pieces]
        result = pieces[0].new_empty((*pieces[0].shape[:-1], len(pieces) * pieces[0].shape[-1]), dtype=dtype)
        for channels, piece in zip(result.chunk(len(pieces), -1), pieces, strict=True):
            channels.copy_(piece)
        return result


def to_codes(q: Tensor, kv_dtype: str) -> Tensor:
    """Queries whose products with keys on the codes' axes are those with the keys themselves."""
    return q @ _rotation(q.shape[-1], q.dtype, q.device)[1].T if kv_dtype == "int4" else q


def from_codes(x: Tensor, kv_dtype: str) -> Tensor:
    return x @ _rotation(x.shape[-1], x.dtype, x.device)[1] if kv_dtype == "int4" else x


def unpack(packed: Tensor, kv_dtype: str, dtype: torch.dtype) -> Tensor:
    """From [..., bytes] to [..., width]."""
    codes = Codes.read(packed, kv_dtype)
    x = codes.numbers(torch.promote_types(dtype, torch.float32))
    return from_codes(x if codes.zero is None else x.sub_(codes.zero), kv_dtype).mul_(codes.scale).to(dtype)


@torch.library.custom_op("hf_swa::pack", mutates_args=())
def _pack_operator(x: Tensor, kv_dtype: str) -> Tensor:
    return _pack(x, kv_dtype).contiguous()


@_pack_operator.register_fake
def _(x: Tensor, kv_dtype: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], vector_bytes(x.shape[-1], kv_dtype, 0)), dtype=torch.uint8)


def pack(x: Tensor, kv_dtype: str) -> Tensor:
    """From [..., width] to [..., bytes]. A compiler gets an operator, as it would not keep the arithmetic."""
    return (_pack_operator if torch.compiler.is_compiling() else _pack)(x.detach(), kv_dtype)


@torch.library.custom_op("hf_swa::rounded", mutates_args=())
def rounded(x: Tensor, kv_dtype: str) -> Tensor:
    """What a cache gives back for `x`, [..., width]. The gradient passes straight through."""
    with torch.autocast(x.device.type, enabled=False):
        return unpack(_pack(x, kv_dtype), kv_dtype, x.dtype).contiguous()


@rounded.register_fake
def _(x: Tensor, kv_dtype: str) -> Tensor:
    return x.new_empty(x.shape)


def _straight_through(_: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad, None


rounded.register_autograd(_straight_through)
