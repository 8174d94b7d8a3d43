"""Pieces that the Triton kernels share. Scores are kept in base 2, so `scale` includes log2(e)."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(-1e30)  # a masked score: finite, and below the running maximum's start, so it weighs nothing
START = tl.constexpr(-1e29)


@triton.jit
def head(pointer, strides, row, group):
    return pointer + row.to(tl.int64) * strides[0] + group.to(tl.int64) * strides[1]


@triton.jit
def load(pointer, stride, tokens, valid, D: tl.constexpr, BD: tl.constexpr, ROLL: tl.constexpr = False):
    """[tokens, BD], zero where not `valid` and beyond the head's width. ROLL swaps the head's halves."""
    channels = tl.arange(0, BD)
    source = tl.where(channels < D // 2, channels + D // 2, channels - D // 2) if ROLL else channels
    at = pointer + tokens.to(tl.int64)[:, None] * stride + source[None, :]
    return tl.load(at, mask=valid[:, None] & (channels < D)[None, :], other=0.0)


@triton.jit
def store(pointer, stride, tokens, valid, values, D: tl.constexpr, BD: tl.constexpr):
    channels = tl.arange(0, BD)
    at = pointer + tokens.to(tl.int64)[:, None] * stride + channels[None, :]
    tl.store(at, values.to(pointer.dtype.element_ty), mask=valid[:, None] & (channels < D)[None, :])


@triton.jit
def turned(x, pointer, stride, tokens, valid, COS, SIN, index, D: tl.constexpr, BD: tl.constexpr):
    """The tile `x` of `pointer`, rotated by rows `index` of a Rotation where `valid`."""
    cos, sin = load(COS, D, index, valid, D, BD), load(SIN, D, index, valid, D, BD)
    rotated = x.to(tl.float32) * cos + load(pointer, stride, tokens, valid, D, BD, True).to(tl.float32) * sin
    return tl.where(valid[:, None], rotated.to(x.dtype), x)


@triton.jit
def dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def accumulate(acc, total, top, scores, values):
    """One step of the online softmax."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return acc * decay[:, None] + dot(weights, values), total * decay + tl.sum(weights, 1), new_top


@triton.jit
def visible(queries, keys, past, window):
    """The rule, sinks aside: query `t` is key `t + past`."""
    gap = queries + past - keys
    return (gap >= 0) & (gap < window)
