"""Triton kernels for one token: the cache's slots are split between programs, whose softmaxes are then joined."""

import triton
import triton.language as tl

from .tiles import HIDDEN, LOG2_E, START, accumulate, dot, load, store


@triton.jit(do_not_specialize=["repeats"])
def split(
    Q, ENTRIES, STARTS, LENGTHS, PARTS, LSE, scale, repeats,
    D: tl.constexpr, BD: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The query heads of a KV head are the rows of one small product, so each key is read once."""
    flat, part = tl.program_id(0), tl.program_id(1)
    K, length = ENTRIES + tl.load(STARTS + flat).to(tl.int64) * 2 * D, tl.load(LENGTHS + flat)
    each, members = tl.cdiv(length, tl.num_programs(1) * BN) * BN, tl.arange(0, BR)
    q = load(Q, D, flat * repeats + members, members < repeats, D, BD)
    acc, total, top = tl.zeros([BR, BD], tl.float32), tl.zeros([BR], tl.float32), tl.full([BR], START, tl.float32)
    for block in range(part * each, tl.minimum((part + 1) * each, length), BN):
        keys = block + tl.arange(0, BN)
        seen = keys < length
        k, v = load(K, 2 * D, keys, seen, D, BD), load(K + D, 2 * D, keys, seen, D, BD)
        scores = tl.where(seen[None, :], dot(q, tl.trans(k)) * (scale * LOG2_E), HIDDEN)
        acc, total, top = accumulate(acc, total, top, scores, v)
    at = (flat * repeats + members) * tl.num_programs(1) + part
    total = tl.maximum(total, 1e-30)  # a part may see no key
    store(PARTS, D, at, members < repeats, acc / total[:, None], D, BD)
    tl.store(LSE + at, top + tl.log2(total), mask=members < repeats)


@triton.jit(do_not_specialize=["parts"])
def join(PARTS, LSE, OUT, parts, D: tl.constexpr, BD: tl.constexpr, BP: tl.constexpr):
    flat, index, channels = tl.program_id(0), tl.arange(0, BP), tl.arange(0, BD)
    lse = tl.load(LSE + flat * parts + index, mask=index < parts, other=HIDDEN)
    weights = tl.exp2(lse - tl.max(lse, 0))
    out = tl.sum(load(PARTS, D, flat * parts + index, index < parts, D, BD) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(OUT + flat * D + channels, out.to(OUT.dtype.element_ty), mask=channels < D)
