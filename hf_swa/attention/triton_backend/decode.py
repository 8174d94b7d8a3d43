"""Triton kernels for one token: the cache's slots are split between programs, whose softmaxes are then joined."""

import triton
import triton.language as tl

from .tiles import HIDDEN, LOG2_E, START, accumulate, dot, head, load, store, turned


@triton.jit(do_not_specialize=["slots", "each", "sinks", "groups", "repeats"])
def split(
    Q, K, V, BIAS, COS, SIN, PARTS, LSE, sq, sk, sv, scale, slots, each, sinks, groups, repeats,
    D: tl.constexpr, BD: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The query heads of a group are the rows of one small product, so each key is read once."""
    flat, part = tl.program_id(0), tl.program_id(1)
    row, group = flat // groups, flat % groups
    K, V = head(K, sk, row, group), head(V, sv, row, group)
    members = tl.arange(0, BR)
    q = load(head(Q, sq, row, group), sq[2], members, members < repeats, D, BD)
    acc, total, top = tl.zeros([BR, BD], tl.float32), tl.zeros([BR], tl.float32), tl.full([BR], START, tl.float32)
    for block in range(part * each, tl.minimum((part + 1) * each, slots), BN):
        keys = block + tl.arange(0, BN)
        seen = keys < slots
        k, v = load(K, sk[2], keys, seen, D, BD), load(V, sv[2], keys, seen, D, BD)
        if COS is not None:  # noqa: SIM102 - the outer test is made at compile time
            if block < sinks:
                k = turned(k, K, sk[2], keys, keys < sinks, COS, SIN, row * sinks + keys, D, BD)
        if BIAS is not None:
            seen &= tl.load(BIAS + row.to(tl.int64) * slots + keys, mask=seen, other=0.0) == 0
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
