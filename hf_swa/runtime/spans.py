"""Attention for any number of tokens, with or without a cache."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import WindowCache
from ..cache.slots import NOWHERE, Slots
from ..cache.state import BatchState, Placement
from ..cache.store import Store
from ..cache.stores import sections
from ..errors import UnsupportedError
from ..kernels import flash, operators
from ..kernels.layout import Layout, pack
from ..kernels.rounding import pack as pack_entries
from ..kernels.spec import AttentionSpec
from .attachment import ModelAttention
from .heads import apart, as_written
from .plan import Plan, check_heads

SHORT = 128  # ragged batches up to this many columns, if within the window, go through one masked call


class DeepEnough(Exception):  # noqa: N818
    """Ends a forward call whose remaining layers cannot affect the result."""


class Continuation(NamedTuple):
    """How a call goes on from some rows of a cache."""

    cache: WindowCache
    batch: int  # of the whole cache
    rows: slice
    cached: int  # none of those rows holds more tokens
    counts: Tensor  # what they hold afterwards


class _Section(NamedTuple):
    """A call's keys and values, as they go into a store."""

    store: Store
    number: int
    k: Tensor
    v: Tensor


class SpanPlan(Plan):
    """With a `depth`, only so many layers run, and the last of them only stores its keys."""

    def __init__(
        self,
        model: ModelAttention,
        placement: Placement,
        before: BatchState,
        continuation: Continuation | None = None,
        depth: int | None = None,
    ) -> None:
        super().__init__(model)
        self.continuation, self.depth = continuation, depth
        self.packed = packed_layout(placement, before)
        self.shared: dict[int, list[Tensor]] = {}
        self.is_fresh = self.is_cut_off = False
        self.short_mask: Tensor | None = None
        if not self.is_traced:
            self._look_at(Layout.of(self.packed, placement.indices.shape[1], before.sinks), placement.indices)
        if continuation is not None:
            cache, cached = continuation.cache, continuation.cached
            self.is_cut_off = cache.has_cut_gradient and cached > 0
            slots = list(zip(cache.stores.rules, cache.stores.slots(), strict=True))
            self.reads = [_reads(each, before.counts, cached) for _, each in slots] if cached else []
            self.moves = cache.stores.moves(before.counts, continuation.counts) if cached else None
            self.writes = [torch.stack([each.holding(placement.kept, continuation.counts) for _, each in slots], 1)]
            if (order := placement.pin_order) is not None:
                pins = [order + each.main if rule.pins else torch.full_like(order, NOWHERE) for rule, each in slots]
                self.writes.append(torch.stack(pins, 1))

    def _look_at(self, layout: Layout, index: Tensor) -> None:
        """Find out whether the stock kernel can serve the layers in which no head's window is yet exceeded."""
        self.is_fresh = not any(span.start for span in layout.spans) and (layout.is_whole or index.shape[1] <= SHORT)
        if self.is_fresh and not layout.is_whole:
            document = np.full(index.shape, -1)  # padding is a document of its own, so it stays finite
            for number, span in enumerate(layout.spans):
                np.put_along_axis(document[span.rows], span.columns, number, 1)
            same = document[:, None, :, None] == document[:, None, None, :]
            self.short_mask = torch.from_numpy(same if self.model.specs[0].two_sided else np.tril(same)).to(
                index.device
            )

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, logits: Tensor | None
    ) -> Tensor:
        spec, goes_on = self.model.specs[layer], self.continuation
        check_heads(spec, k)
        if not self.is_traced:  # a compiler forbids side effects in a recomputed layer
            self.layers_run += 1
        source = self.model.sources[layer] if self.model.sources else None
        new = [] if goes_on is None or source is not None else self._sections(goes_on, layer, k, v)
        if self.depth is not None and layer + 1 >= self.depth:
            self._write(new)
            raise DeepEnough
        k, v = as_written(spec.groups, k), as_written(spec.groups, v)
        if self.is_fresh and logits is None and _sees_all(spec, k.shape[2]):
            out = _stock_attention(q, k, v, self.short_mask, not spec.two_sided, scale, dropout)
        else:
            past = self._past(new, layer) if source is None else self.shared.get(source, [])
            seed = torch.randint(2**62, (), device="cpu") if dropout else None
            tensors = past, self.packed, self.model.frequencies.get(spec.frequencies), seed, logits
            out = operators.attend(q, k, v, *tensors, self.model.texts[layer], self.model.backend, scale, dropout)[0]
            if self.is_cut_off and out.requires_grad:
                _refuse_gradient() if self.is_traced else out.register_hook(_refuse_gradient)
        self._write(new)
        return out

    def _sections(self, goes_on: Continuation, layer: int, k: Tensor, v: Tensor) -> list[_Section]:
        cache, groups, pairs = goes_on.cache, self.model.specs[layer].groups, [(k, v)]
        if kv_dtype := groups[-1].rule.kv_dtype:
            if k.requires_grad or v.requires_grad:
                cache.has_cut_gradient = True
            *pairs, (k, v) = zip(apart(groups, k), apart(groups, v), strict=True)
            pairs = [*pairs, (pack_entries(k, kv_dtype), pack_entries(v, kv_dtype))]  # torch 2.11 traces it as a tuple
        numbered = zip(sections(cache.groups, layer), pairs, strict=True)
        return [_Section(cache.store(number, goes_on.batch, k), number, k, v) for number, (k, v) in numbered]

    def _past(self, new: list[_Section], layer: int) -> list[Tensor]:
        if not new or self.continuation is None or not self.reads:
            return []
        rows = self.continuation.rows
        past = [x.store.read(block, self.reads[block.rule], rows) for x in new for block in x.store.blocks[x.number]]
        if layer in self.model.sources:  # later layers need it as it was before the write
            self.shared[layer] = [entries.clone() for entries in past]
        return past

    def _write(self, new: list[_Section]) -> None:
        for store, number, k, v in new:
            assert self.continuation is not None
            if self.moves is not None:
                store.move(number, *self.moves, self.continuation.rows)
            for slots in self.writes:
                store.write(number, slots, self.continuation.rows, k, v)


def _refuse_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "no gradient flows through a cache with a kv_dtype to the earlier calls that filled it; train on the whole "
        "text in one call, or fill the cache under torch.no_grad()"
    )


def packed_layout(placement: Placement, before: BatchState) -> Tensor:
    earlier = before.sink_positions[:, :-1], before.pins, before.pin_positions
    return pack(placement.indices, placement.positions, placement.pinned, *earlier)


def _reads(slots: Slots, counts: Tensor, cached: int) -> Tensor | int:
    """The past as the operator takes it: the pins, then the tokens that the next one sees, oldest first."""
    seen = min(cached, slots.sinks + slots.window - 1)
    if not (slots.room or slots.pins):
        return seen
    order = torch.arange(seen, device=counts.device)
    tokens = order + (order >= slots.sinks) * (counts - (slots.sinks + slots.window - 1)).clamp(min=0)
    pins = torch.arange(slots.main, slots.main + slots.pins, device=counts.device).expand(counts.shape[0], -1)
    return torch.cat([pins, slots.ring(tokens)], 1)


def _sees_all(spec: AttentionSpec, tokens: int) -> bool:
    if spec.two_sided:
        return all(rule.window is None or tokens <= rule.window // 2 + 1 for rule, _ in spec.groups)
    return not spec.softcap and all(rule.is_causal_for(tokens) for rule, _ in spec.groups)


def _stock_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float, dropout: float
) -> Tensor:
    """PyTorch picks its fastest kernel."""
    k, v = fused_heads(q, k, v, mask is not None)
    options: Any = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1], "is_causal": is_causal and mask is None}
    out = F.scaled_dot_product_attention(q, k, v, mask if mask is None else mask.to(q.device), dropout, **options)
    return out.transpose(1, 2)


def fused_heads(q: Tensor, k: Tensor, v: Tensor, has_mask: bool) -> tuple[Tensor, Tensor]:
    """On a GPU only the flash kernels take grouped queries. Without them SDPA would form all n x n scores."""
    repeats = q.shape[1] // k.shape[1]
    if repeats == 1 or q.is_cpu or (not has_mask and flash.applies(q.device, q.dtype, q.shape[3], 0.0)):
        return k, v
    return k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
