"""The Triton back end for CUDA. Importing it needs Triton."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from ...pattern import Rule
from ...rotary import Turn
from ..base import Anchors
from ..portable import Portable
from . import decode, span

INTERPRETED = triton.knobs.runtime.interpret
MAX_SINKS, MAX_WIDTH, MAX_PARTS = 64, 256, 64
PROGRAMS = 512  # decode splits the keys until there are about this many programs


@functools.cache
def _runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    if INTERPRETED:
        return dtype in (torch.float32, torch.float16)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and dtype.itemsize == 2


def applies(q: Tensor, dropout: float) -> bool:
    return not dropout and q.shape[-1] <= MAX_WIDTH and _runs_on(q.device, q.dtype)


def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@functools.cache
def _has_large_shared_memory(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))


def _tiles(q: Tensor, kernel: str) -> dict[str, int]:
    """(queries, keys, warps, stages) that fit the card's shared memory. Fixed, as tuning would compile many times."""
    width = _tile(q.shape[-1])
    if INTERPRETED:
        choice = (32, 16, 4, 1)
    elif width > 128:
        choice = (32, 32, 4, 1)
    elif _has_large_shared_memory(q.device):
        choice = {"forward": (128, 64, 8, 3), "queries": (128, 32, 8, 3), "keys": (64, 128, 8, 2)}[kernel]
    else:
        choice = {"forward": (64, 64, 4, 2), "queries": (64, 32, 4, 2), "keys": (32, 64, 4, 2)}[kernel]
    return dict(zip(("BM", "BN", "num_warps", "num_stages"), choice, strict=True), D=q.shape[-1], BD=width)


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _token_major(like: Tensor) -> Tensor:
    """Laid out as Transformers wants attention's output, which saves a copy there."""
    rows, groups, repeats, length, width = like.shape
    return like.new_empty(rows, length, groups, repeats, width).permute(0, 2, 3, 1, 4)


def _arguments(inputs: tuple[Any, ...], out: Tensor, early: int, window: int, scale: float) -> dict[str, Any]:
    q, k, v, *_ = inputs
    strides = {name: x.stride()[:-1] for name, x in zip(("sq", "sk", "sv", "so"), (q, k, v, out), strict=True)}
    sizes = {"length": q.shape[3], "past": k.shape[2] - q.shape[3], "groups": q.shape[1], "repeats": q.shape[2]}
    return {**strides, **sizes, "early": early, "window": window, "scale": scale}


def _sink_arguments(keys: Tensor | None, cos: Tensor | None) -> dict[str, int]:
    count = 0 if keys is None else keys.shape[2]
    return {"sinks": count, "BS": _tile(count), "turn_stride": 0 if cos is None or len(cos) == 1 else cos[0].numel()}


class _Attention(torch.autograd.Function):
    """Inputs: early, window, scale, then q, k, v, the sinks' keys and values, and their Turn."""

    @staticmethod
    def forward(ctx: Any, early: int, window: int, scale: float, *inputs: Any) -> Tensor:
        q = inputs[0]
        out, lse = _token_major(q), q.new_empty(q.shape[:4], dtype=torch.float32)
        ctx.rule = early, window, scale
        ctx.sinks = _sink_arguments(inputs[3], inputs[5])
        tiles = _tiles(q, "forward")
        grid = (q.shape[:3].numel() * triton.cdiv(q.shape[3], tiles["BM"]),)
        with torch.cuda.device_of(q):
            span.forward[grid](*inputs, out, lse, **_arguments(inputs, out, *ctx.rule), **ctx.sinks, **tiles)
        ctx.save_for_backward(*inputs, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors  # offloading may have changed their strides
        q, k, v, sink_keys, *_ = inputs
        dq, dk, dv, delta = _token_major(q), k.new_empty(k.shape), v.new_empty(v.shape), torch.empty_like(lse)
        out, grad = (x if x.stride() == dq.stride() else _token_major(q).copy_(x) for x in (out, grad))
        arguments = _arguments(tuple(inputs), out, *ctx.rule)
        tiles = _tiles(q, "queries")
        programs = (triton.cdiv(q.shape[3], tiles["BM"]), *q.shape[:3])
        shares = [None if sink_keys is None else lse.new_empty(*programs, *sink_keys.shape[2:]) for _ in range(2)]
        with torch.cuda.device_of(q):
            grid = (programs[0] * q.shape[:3].numel(),)
            span.backward_queries[grid](*inputs, out, lse, grad, delta, dq, *shares, **arguments, **ctx.sinks, **tiles)
            tiles = _tiles(q, "keys")
            grid = (k.shape[:2].numel() * triton.cdiv(k.shape[2], tiles["BN"]),)
            span.backward_keys[grid](q, k, v, lse, grad, delta, dk, dv, **arguments, **tiles)
        dsinks = [None if share is None else share.sum((0, 3)).to(q.dtype) for share in shares]
        return None, None, None, dq, dk, dv, *dsinks, None, None


class Triton(Portable):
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
        length = q.shape[3]
        early = rule.early_queries(start, length)
        # Plain causal attention has a fused kernel already, so a short prompt never waits for the compiler.
        if (early == length and not start) or rule.sinks > MAX_SINKS:
            return super().attend(q, k, v, rule, start, anchors, scale, dropout)
        extras: list[Tensor | None] = [None] * 4
        for sinks in anchors:
            tensors = (sinks.keys.to(q.dtype), sinks.values, *(sinks.turn or ()))
            extras[: len(tensors)] = [x.contiguous() for x in tensors]
        window = 1 if early == length else rule.window
        return _Attention.apply(early, window, scale, _dense(q), _dense(k), _dense(v), *extras)

    def decode(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, turn: Turn | None, scale: float) -> Tensor:
        (rows, groups, repeats, width), slots = q.shape, k.shape[2]
        block = 16 if INTERPRETED else 64 if width <= 128 else 32
        each = triton.cdiv(slots, block * min(triton.cdiv(PROGRAMS, rows * groups), MAX_PARTS)) * block
        parts = triton.cdiv(slots, each)
        q, out = _dense(q), q.new_empty(q.shape)
        partial = q.new_empty(rows, groups, repeats, parts, width, dtype=torch.float32)
        lse = partial.new_empty(partial.shape[:-1])
        cos, sin = turn or (None, None)
        strides = (x.stride()[:-1] for x in (q, k, v))
        sizes = slots, each, 0 if cos is None else cos.shape[2], groups, repeats
        widths = {"D": width, "BD": _tile(width)}
        with torch.cuda.device_of(q):
            decode.split[rows * groups, parts](
                q, k, v, bias, cos, sin, partial, lse, *strides, scale, *sizes,
                **widths, BR=_tile(repeats), BN=block, num_stages=2,
            )  # fmt: skip
            decode.join[(rows * groups * repeats,)](partial, lse, out, parts, **widths, BP=MAX_PARTS)
        return out
