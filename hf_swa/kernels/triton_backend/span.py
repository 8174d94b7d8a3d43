"""Triton kernels for a span of tokens: forward, and the two halves of backward.

A program handles one block of one head. Heads vary fastest in the grid, so that they share keys in the L2 cache.
"""

import triton
import triton.language as tl

from .tiles import HIDDEN, LOG2_E, START, accumulate, dot, head, load, store, turned, visible

SIZES = ["length", "past", "window", "sinks", "groups", "repeats"]  # a new value never recompiles


@triton.jit
def _query_block(length, groups, repeats, BM: tl.constexpr):
    """(row, KV head, query head within it, first query). Late blocks go first, as full heads are slowest there."""
    heads = tl.num_programs(0) // tl.cdiv(length, BM)
    flat = tl.program_id(0) % heads
    first = (tl.cdiv(length, BM) - 1 - tl.program_id(0) // heads) * BM
    return flat // (groups * repeats), flat // repeats % groups, flat % repeats, first


@triton.jit
def _key_bounds(first, length, past, window, BM: tl.constexpr, BN: tl.constexpr):
    """Keys from bound 1 to bound 2 are seen by the whole block; those from 0 to 1 and from 2 to 3 need the mask."""
    last = tl.minimum(first + BM, length) - 1
    low = tl.maximum(first + past - window + 1, 0) // BN * BN
    diagonal = (first + past + 1) // BN * BN
    clear = tl.cdiv(tl.maximum(last + past - window + 1, 0), BN) * BN
    return low, tl.minimum(clear, diagonal), diagonal, last + past + 1


@triton.jit(do_not_specialize=SIZES)
def forward(
    Q, K, V, SK, SV, COS, SIN, OUT, LSE, sq, sk, sv, so, turn_stride, scale,
    length, past, window, sinks, groups, repeats,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    row, group, member, first = _query_block(length, groups, repeats, BM)
    Q, OUT = head(Q, sq, row, group) + member.to(tl.int64) * sq[2], head(OUT, so, row, group) + member * so[2]
    K, V = head(K, sk, row, group), head(V, sv, row, group)
    queries = first + tl.arange(0, BM)
    real = queries < length
    q = load(Q, sq[3], queries, real, D, BD)
    acc, total, top = tl.zeros([BM, BD], tl.float32), tl.zeros([BM], tl.float32), tl.full([BM], START, tl.float32)
    scale *= LOG2_E

    if SK is not None:
        slots = tl.arange(0, BS)
        at = (row * groups + group) * sinks + slots
        moved = q
        if COS is not None:
            offset = row.to(tl.int64) * turn_stride
            moved = turned(q, Q, sq[3], queries, real, COS + offset, SIN + offset, queries, D, BD)
        sink_scores = dot(moved, tl.trans(load(SK, D, at, slots < sinks, D, BD))) * scale
        sink_scores = tl.where(real[:, None] & (slots < sinks)[None, :], sink_scores, HIDDEN)
        acc, total, top = accumulate(acc, total, top, sink_scores, load(SV, D, at, slots < sinks, D, BD))

    bounds = _key_bounds(first, length, past, window, BM, BN)
    for part in tl.static_range(3):
        for block in range(bounds[part], bounds[part + 1], BN):
            keys = block + tl.arange(0, BN)
            exists = keys < length + past
            scores = dot(q, tl.trans(load(K, sk[2], keys, exists, D, BD))) * scale
            if part != 1:
                scores = tl.where(visible(queries[:, None], keys[None, :], past, window), scores, HIDDEN)
            acc, total, top = accumulate(acc, total, top, scores, load(V, sv[2], keys, exists, D, BD))

    total = tl.where(real, total, 1.0)
    store(OUT, so[3], queries, real, acc / total[:, None], D, BD)
    LSE += ((row * groups + group) * repeats + member).to(tl.int64) * length
    tl.store(LSE + queries, top + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=SIZES)
def backward_queries(
    Q, K, V, SK, SV, COS, SIN, OUT, LSE, GRAD, DELTA, DQ, DSK, DSV, sq, sk, sv, so, turn_stride, scale,
    length, past, window, sinks, groups, repeats,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    """Writes the queries' gradient, this block's share of the sinks', and DELTA for `backward_keys`.

    OUT, GRAD and DQ have the same strides.
    """
    row, group, member, first = _query_block(length, groups, repeats, BM)
    Q, K, V = head(Q, sq, row, group) + member.to(tl.int64) * sq[2], head(K, sk, row, group), head(V, sv, row, group)
    out_at = head(0, so, row, group) + member * so[2]
    queries = first + tl.arange(0, BM)
    real = queries < length
    q, grad = load(Q, sq[3], queries, real, D, BD), load(GRAD + out_at, so[3], queries, real, D, BD)
    delta = tl.sum(grad.to(tl.float32) * load(OUT + out_at, so[3], queries, real, D, BD).to(tl.float32), 1)
    stats = ((row * groups + group) * repeats + member).to(tl.int64) * length + queries
    tl.store(DELTA + stats, delta, mask=real)
    lse = tl.load(LSE + stats, mask=real, other=-START)[:, None]
    dq = tl.zeros([BM, BD], tl.float32)

    if SK is not None:
        slots = tl.arange(0, BS)
        at, is_sink = (row * groups + group) * sinks + slots, slots < sinks
        moved, sink_keys = q, load(SK, D, at, is_sink, D, BD)
        offset = row.to(tl.int64) * turn_stride
        if COS is not None:
            moved = turned(q, Q, sq[3], queries, real, COS + offset, SIN + offset, queries, D, BD)
        sink_scores = dot(moved, tl.trans(sink_keys)) * (scale * LOG2_E)
        sink_weights = tl.exp2(tl.where(real[:, None] & is_sink[None, :], sink_scores, HIDDEN) - lse)
        dsink = sink_weights * (dot(grad, tl.trans(load(SV, D, at, is_sink, D, BD))) - delta[:, None])
        dq = dot(dsink, sink_keys)
        if COS is not None:  # turn the gradient back
            cos, sin = (
                load(COS + offset, D, queries, real, D, BD),
                load(SIN + offset, D, queries, real, D, BD),
            )
            dq = dq * cos - dot(dsink, load(SK, D, at, is_sink, D, BD, True)) * sin
        share = tl.program_id(0) * sinks + slots
        store(DSK, D, share, is_sink, dot(tl.trans(dsink), moved) * scale, D, BD)
        store(DSV, D, share, is_sink, dot(tl.trans(sink_weights), grad), D, BD)

    bounds = _key_bounds(first, length, past, window, BM, BN)
    for part in tl.static_range(3):
        for block in range(bounds[part], bounds[part + 1], BN):
            keys = block + tl.arange(0, BN)
            k, v = load(K, sk[2], keys, keys < length + past, D, BD), load(V, sv[2], keys, keys < length + past, D, BD)
            scores = dot(q, tl.trans(k)) * (scale * LOG2_E)
            if part != 1:
                scores = tl.where(visible(queries[:, None], keys[None, :], past, window), scores, HIDDEN)
            dq += dot(tl.exp2(scores - lse) * (dot(grad, tl.trans(v)) - delta[:, None]), k)
    store(DQ + out_at, so[3], queries, real, dq * scale, D, BD)


@triton.jit(do_not_specialize=[name for name in SIZES if name != "sinks"])
def backward_keys(
    Q, K, V, LSE, GRAD, DELTA, DK, DV, sq, sk, sv, so, scale,
    length, past, window, groups, repeats,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """One block of keys, summed over its query heads, so no atomics are needed. DK and DV are contiguous."""
    heads = tl.num_programs(0) // tl.cdiv(length + past, BN)
    flat, first = tl.program_id(0) % heads, tl.program_id(0) // heads * BN
    row, group = flat // groups, flat % groups
    keys = first + tl.arange(0, BN)
    exists = keys < length + past
    k = load(head(K, sk, row, group), sk[2], keys, exists, D, BD)
    v = load(head(V, sv, row, group), sv[2], keys, exists, D, BD)
    dk, dv = tl.zeros([BN, BD], tl.float32), tl.zeros([BN, BD], tl.float32)
    low = tl.maximum(first - past, 0) // BM * BM
    high = tl.minimum(first + BN - 1 - past + window, length)
    blocks = tl.cdiv(tl.maximum(high - low, 0), BM)
    for step in range(blocks * repeats):
        member = (step // blocks).to(tl.int64)
        queries = low + step % blocks * BM + tl.arange(0, BM)
        real = queries < length
        q = load(head(Q, sq, row, group) + member * sq[2], sq[3], queries, real, D, BD)
        grad = load(head(GRAD, so, row, group) + member * so[2], so[3], queries, real, D, BD)
        stats = (flat * repeats + member) * length + queries
        lse, delta = tl.load(LSE + stats, mask=real, other=-START), tl.load(DELTA + stats, mask=real, other=0.0)
        scores = dot(k, tl.trans(q)) * (scale * LOG2_E)
        seen = visible(queries[None, :], keys[:, None], past, window)
        weights = tl.exp2(tl.where(seen, scores, HIDDEN) - lse[None, :])
        dv += dot(weights, grad)
        dk += dot(weights * (dot(v, tl.trans(grad)) - delta[None, :]), q)
    at = flat.to(tl.int64) * (length + past) * D
    store(DK + at, D, keys, exists, dk * scale, D, BD)
    store(DV + at, D, keys, exists, dv, D, BD)
