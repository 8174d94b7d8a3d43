"""The registered operators. Each serves a whole layer in one call, whatever its heads, padding and packing.

`torch.compile` and `torch.export` see only these, so a new layout of the tokens never means a new graph.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.pattern import Rule
from .backends import backend, choose
from .base import Softmax, wide_dtype
from .layout import Layout
from .packed import join_past
from .parts import Part, Parts
from .rounding import unpack
from .spec import AttentionSpec

STATES = 8  # at least as many as a layer has kernel calls that draw their own random numbers


class _Group(NamedTuple):
    """The heads that share a rule, as [batch, columns, heads, width], the keys and values with their past."""

    query_heads: slice | Tensor
    kv_heads: slice | Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    parts: list[Part]
    packed: tuple[Tensor, str] | None  # a past that `k` and `v` lack, and its format


class _Layer:
    """What the forward and the backward pass both make of the operator's arguments."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, past: list[Tensor], *description: Any) -> None:
        packed, self.inv_freq, seed, text, name, scale, dropout = description
        self.q, self.k, self.v, self.past = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), past
        self.spec = spec = AttentionSpec.from_json(text)
        self.layout = Layout.of(packed, q.shape[2], spec.sinks)
        self.backend = backend(choose(name, q.device, q.dtype, q.shape[3], dropout, bool(spec.softcap)))
        self.softmax = Softmax(scale, spec.softcap, dropout, 0 if seed is None else int(seed))

    def groups(self, in_blocks: bool = False) -> Iterator[_Group]:
        """`in_blocks` leaves a rounded past packed, unless a window bounds it."""
        repeats = self.q.shape[2] // self.k.shape[2]
        for number, (rule, heads) in enumerate(self.spec.groups):
            query_heads, kv_heads = self._heads(heads, repeats), self._heads(heads, 1)
            k, v = self.k[:, :, kv_heads], self.v[:, :, kv_heads]
            packed = None
            if self.past and rule.kv_dtype and in_blocks and rule.window is None:
                packed = self.past[number], rule.kv_dtype
            elif self.past:
                past = unpack(self.past[number], rule.kv_dtype, k.dtype) if rule.kv_dtype else self.past[number]
                k, v = (torch.cat([past[:, :, :, n].transpose(1, 2), x], 1) for n, x in enumerate((k, v)))
            parts = self._parts(rule, k.shape[1], packed is not None)
            yield _Group(query_heads, kv_heads, self.q[:, :, query_heads], k, v, parts, packed)

    def join_packed(self, group: _Group, entries: Tensor, kv_dtype: str, out: Tensor, lse: Tensor) -> None:
        """Add the group's past to what its parts gave."""
        device = self.q.device
        parts = Parts(Rule(None), None, 0, 0, device)
        for queries, rows, count in self.layout.once(("earlier", device), lambda: parts.earlier(self.layout.spans)):
            own = [x[:, :, group.query_heads][queries] for x in (out, lse)]
            results = join_past(self.backend, group.q[queries], entries[rows, :, :count], kv_dtype, self.softmax, own)
            for x, values in zip((out, lse), results, strict=True):
                _assign(x, group.query_heads, queries, values)

    def _heads(self, heads: tuple[int, ...], repeats: int) -> slice | Tensor:
        if len(self.spec.groups) == 1:  # under tensor parallelism, a share of those that the spec names
            return slice(None)
        if heads[-1] - heads[0] == len(heads) - 1:
            return slice(heads[0] * repeats, (heads[-1] + 1) * repeats)
        members, device = [head * repeats + member for head in heads for member in range(repeats)], self.q.device
        return self.layout.once((heads, repeats, device), lambda: torch.tensor(members, device=device))

    def _parts(self, rule: Any, columns: int, is_apart: bool) -> list[Part]:
        """Where the past `is_apart`, they cover only the call's own keys."""
        spec, device, packs = self.spec, self.q.device, self.backend.packs

        def make() -> list[Part]:
            spans = [span._replace(start=0) for span in self.layout.spans] if is_apart else self.layout.spans
            rotary = None if self.inv_freq is None else spec.rotary(self.inv_freq)
            parts = Parts(rule, rotary, columns - self.q.shape[1], self.layout.pin_slots, device)
            batches = [spans] if packs and spans else [[span] for span in spans]
            return [part for each in batches for part in (parts.two_sided if spec.two_sided else parts.causal)(each)]

        return self.layout.once((rule, spec[2:], columns, device, packs, is_apart), make)

    def empty(self, like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Zero where no part writes, which is at padding."""
        return (like.new_empty if self.layout.is_whole else like.new_zeros)(shape, dtype=dtype)


def _assign(x: Tensor, heads: slice | Tensor, queries: Any, values: Tensor) -> None:
    if isinstance(heads, slice):
        x[:, :, heads][queries] = values
    elif isinstance(queries[0], slice):
        x[queries][:, :, heads] = values
    else:
        x[queries[0][..., None], queries[1][..., None], heads] = values


# The layout is read on the host, which a CUDA graph would not repeat.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded)


@torch.library.custom_op("hf_swa::attend", mutates_args=(), tags=_TAGS)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: list[Tensor],
    layout: Tensor,
    inv_freq: Tensor | None,
    seed: Tensor | None,
    sink_logits: Tensor | None,
    spec: str,
    kernels: str,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """From [batch, heads, columns, width] to [batch, columns, heads, width], its log-sum-exp and dropout's states.

    `past` is empty, or has the cached entries [batch, heads, slots, 2, width] of each of the spec's groups of heads.
    Those of a rounded group are packed, and its `k` and `v` are rounded already.
    `sink_logits`, one for each head, take their share of the softmax and give no value.
    """
    layer = _Layer(q, k, v, past, layout, inv_freq, seed, spec, kernels, scale, dropout)
    out, lse = layer.empty(q, layer.q.shape), layer.empty(q, layer.q.shape[:3], wide_dtype(q))
    for group in layer.groups(in_blocks=not dropout):  # the backward pass must drop alike
        for part in group.parts:
            results = layer.backend.part(part, group.q[part.queries], group.k, group.v, layer.softmax)
            if results[0].shape == out.shape and isinstance(part.queries[0], slice):
                out, lse = (x.contiguous() for x in results)
            else:
                _assign(out, group.query_heads, part.queries, results[0])
                _assign(lse, group.query_heads, part.queries, results[1])
        if group.packed:
            layer.join_packed(group, *group.packed, out, lse)
    if sink_logits is not None:
        out.mul_((lse - sink_logits).sigmoid().unsqueeze(-1))
        lse = torch.logaddexp(lse, sink_logits.to(lse.dtype))
    states = q.new_zeros(STATES if dropout else 0, 2, dtype=torch.int64)
    for row, state in enumerate(layer.softmax.states):
        states[row] = state
    return out, lse, states


@attend.register_fake
def _(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape, states = q.transpose(1, 2).shape, q.new_empty(STATES if arguments[-1] else 0, 2, dtype=torch.int64)
    return q.new_empty(shape), q.new_empty(shape[:3], dtype=wide_dtype(q)), states


@torch.library.custom_op("hf_swa::attend_backward", mutates_args=(), tags=_TAGS[:1])
def attend_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: list[Tensor],
    layout: Tensor,
    inv_freq: Tensor | None,
    seed: Tensor | None,
    sink_logits: Tensor | None,
    spec: str,
    kernels: str,
    scale: float,
    dropout: float,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, as [batch, columns, heads, width], then those of the unrounded `past`."""
    layer = _Layer(q, k, v, past, layout, inv_freq, seed, spec, kernels, scale, dropout)
    layer.softmax.states += states.unbind()
    dq, dk, dv, dpast = q.new_zeros(layer.q.shape), k.new_empty(layer.k.shape), v.new_empty(layer.v.shape), []
    for number, group in enumerate(layer.groups()):
        grads, outs, totals = (x[:, :, group.query_heads] for x in (grad, out, lse))
        dkeys, dvalues = (x.new_zeros(x.shape) for x in (group.k, group.v))
        unreplaced = grads.clone() if any(part.replaces for part in group.parts) else grads
        for part in group.parts:
            if part.replaces:
                unreplaced[part.queries] = 0
        for part in group.parts:
            at = part.queries
            saved = (grads if part.replaces else unreplaced)[at], group.q[at], group.k, group.v, outs[at], totals[at]
            _assign(dq, group.query_heads, at, layer.backend.part_backward(part, saved, dkeys, dvalues, layer.softmax))
        cached = dkeys.shape[1] - q.shape[2]
        dk[:, :, group.kv_heads], dv[:, :, group.kv_heads] = dkeys[:, cached:], dvalues[:, cached:]
        if past and past[number].is_floating_point():
            dpast.append(torch.stack([x[:, :cached].transpose(1, 2) for x in (dkeys, dvalues)], 3).contiguous())
    return [dq, dk, dv, *dpast]


@attend_backward.register_fake
def _(grad: Tensor, out: Tensor, lse: Tensor, states: Tensor, *inputs: Any) -> list[Tensor]:
    exact = [x for x in inputs[3] if x.is_floating_point()]
    return [x.new_empty(x.shape) for x in (*(x.transpose(1, 2) for x in inputs[:3]), *exact)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:3], *inputs[4:8], *inputs[3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[8:]


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    dq, dk, dv, *dpast = attend_backward(grad, *saved[:6], list(saved[10:]), *saved[6:10], *ctx.options)
    dpast += [None] * (len(saved[10:]) - len(dpast))  # a rounded group is the last
    out, lse, logits, dlogits = saved[0], saved[1], saved[9], None
    if logits is not None:
        dlogits = -((logits - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum((0, 1)).to(logits.dtype)
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), dpast, None, None, None, dlogits, *[None] * 4


attend.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("hf_swa::decode", mutates_args=(), tags=(torch.Tag.needs_contiguous_strides,))
def decode(
    q: Tensor,
    entries: Tensor,
    where: list[Tensor],
    sizes: list[int],
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
    kernels: str,
) -> Tensor:
    """`Backend.decode`. It reads nothing back, so a CUDA graph can hold it."""
    return backend(kernels).decode(q, entries, where, sizes, scale, softcap, sink_logits).contiguous()


@decode.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape)
