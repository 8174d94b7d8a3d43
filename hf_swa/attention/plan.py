"""One forward call's attention: split the heads by rule and the tokens by document, and keep the cache up to date."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..cache import Store, WindowCache
from ..errors import UnsupportedError
from ..layout import Ledger, Span
from ..pattern import MAX_PINS, Layers, Rule
from ..rotary import Rotary, Turn
from .backends import choose_backend
from .base import Anchors
from .portable import Portable, sdpa

T = TypeVar("T")
SHORT = 128  # ragged batches up to this many columns, if within the window, go through one masked call


class DeepEnough(Exception):  # noqa: N818
    """Ends a forward call whose remaining layers cannot affect the result."""


class Setting(NamedTuple):
    """What a plan needs to know of the model."""

    layers: Layers
    rotaries: tuple[Rotary | None, ...]  # of each layer
    backend: str
    softcap: float | None = None


class Plan(ABC):
    """Travels to each layer as a keyword argument, so threads and recomputed layers each see their own."""

    def __init__(self, setting: Setting, cache: WindowCache | None, ledger: Ledger) -> None:
        self.setting, self.cache = setting, cache
        self.batch, self.longest = len(ledger.rows), ledger.longest
        self.most_pins = max((len(row.pins) for row in ledger.rows), default=0)
        self.layers_run = 0
        self.rotary: Rotary | None = None  # of the layer that is running
        self._memo: dict[Any, Any] = {}

    def once(self, key: Any, like: Tensor, make: Callable[[], T]) -> T:
        """Share between layers whatever depends only on the layout."""
        key = key, like.device, like.dtype
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        """From Transformers' [batch, heads, tokens, width] to its [batch, tokens, heads, width]."""
        self.layers_run += 1
        groups, self.rotary = self.setting.layers[layer], self.setting.rotaries[layer]
        q = q.unflatten(1, (k.shape[1], -1))
        if len(groups) == 1:
            out = self.group(groups[0].rule, self.store(layer, 0, k), q, k, v, scale, dropout)
        else:
            if sum(len(group.heads) for group in groups) != k.shape[1]:
                raise UnsupportedError("hf_swa cannot mix full and windowed heads in a layer under tensor parallelism")
            out = torch.empty_like(q)
            for index, (rule, heads) in enumerate(groups):
                at = self._heads(heads, q)
                keys = k[:, at]
                out[:, at] = self.group(rule, self.store(layer, index, keys), q[:, at], keys, v[:, at], scale, dropout)
        return out.permute(0, 3, 1, 2, 4).flatten(2, 3)

    def _heads(self, heads: tuple[int, ...], like: Tensor) -> slice | Tensor:
        step = heads[1] - heads[0] if len(heads) > 1 else 1
        if heads == tuple(range(heads[0], heads[-1] + 1, step)):
            return slice(heads[0], heads[-1] + 1, step)
        return self.once(("heads", heads), like, lambda: torch.tensor(heads, device=like.device))

    def store(self, layer: int, index: int, like: Tensor) -> Store | None:
        if self.cache is None:
            return None
        store = self.cache.stores[layer][index]
        limit = self.cache.ring(store.rule).limit
        store.reserve(self.batch, max(min(self.longest, limit), 1), limit, like)
        if store.rule.pins and self.most_pins:
            store.pinned = store.pinned or Store(store.rule)
            store.pinned.reserve(self.batch, self.most_pins, MAX_PINS, like)
        return store

    def backend(self, name: str, q: Tensor, dropout: float, pins: int) -> Portable:
        is_plain = self.rotary is None or 2 * len(self.rotary.inv_freq) == q.shape[-1]
        return choose_backend(name, q, dropout, self.setting.softcap, is_plain, pins)

    @abstractmethod
    def group(
        self, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        """Attention for the heads that follow `rule`."""


class SpanPlan(Plan):
    """Any number of tokens. `first_row` is the cache's row for the input's first; `depth` layers store their keys."""

    def __init__(
        self,
        setting: Setting,
        cache: WindowCache | None,
        ledger: Ledger,
        spans: list[Span],
        first_row: int = 0,
        depth: int | None = None,
    ) -> None:
        super().__init__(setting, cache, ledger)
        self.spans, self.first_row, self.depth = spans, first_row, depth
        self._keys_only = False

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        self._keys_only = layer + 1 == self.depth
        out = super().attend(layer, q, k, v, scale, dropout)
        if self._keys_only:
            raise DeepEnough
        return out

    def group(
        self, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        batch, columns = q.shape[0], q.shape[3]
        if self._keys_only or not self.spans:
            out = q * 0
        elif self.spans[0].columns.shape == (batch, columns):
            out = self._span(0, rule, store, q, k, v, scale, dropout)
        elif columns <= SHORT and self._sees_all(rule, columns) and not any(span.start for span in self.spans):
            out = sdpa(q, k, v, scale, dropout, self.once("short", q, lambda: self._short_mask(batch, columns, q)))
        else:
            out = self._ragged(rule, store, q, k, v, scale, dropout)
        if store is not None and self.cache is not None and self.spans:
            self.cache.is_torn = True
            store.write(k, v, *self.once(("write", rule), k, lambda: self._writes(rule, k)))
            if store.pinned and self.most_pins:
                store.pinned.write(k, v, *self.once("pin writes", k, lambda: self._writes(None, k)))
        return out

    def _sees_all(self, rule: Rule, tokens: int) -> bool:
        """Whether plain attention is right for a document of this length."""
        return rule.is_causal_for(tokens) and not self.setting.softcap

    def _visible(self, same_document: np.ndarray) -> np.ndarray:
        return np.tril(same_document)

    def _ragged(
        self, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        """Drop the padding and attend within each span. One split and one join keep the backward pass linear."""
        batch, columns = q.shape[0], q.shape[3]
        sizes = [span.columns.size for span in self.spans]

        def flat_index() -> Tensor:
            index = [(self._input_rows(span) * columns + span.columns).ravel() for span in self.spans]
            return torch.from_numpy(np.concatenate(index)).to(q.device)

        real = self.once("real", q, flat_index)
        pieces = [x.movedim(-2, 1).flatten(0, 1).index_select(0, real).split(sizes) for x in (q, k, v)]
        outs = []
        for index, span in enumerate(self.spans):
            qs, ks, vs = (piece[index].unflatten(0, span.columns.shape).movedim(1, -2) for piece in pieces)
            outs.append(self._span(index, rule, store, qs, ks, vs, scale, dropout).movedim(-2, 1).flatten(0, 1))
        out = q.new_zeros(batch * columns, *outs[0].shape[1:]).index_copy_(0, real, torch.cat(outs))
        return out.unflatten(0, (batch, columns)).movedim(1, -2)

    def _span(
        self, index: int, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        span = self.spans[index]
        pinned = self._pinned(index, rule, store, k, v) if rule.pins and len(span.pins) else []
        if span.start and store is not None:
            slots = self.once(("read", rule, span.start), k, lambda: self._reads(rule, span.start, k))
            k = torch.cat([store.keys[span.rows, :, slots], k], 2)
            v = torch.cat([store.values[span.rows, :, slots], v], 2)
        sinks = []
        if rule.window is not None and rule.sinks and not rule.is_causal_for(span.end):
            edge, key = rule.window + rule.sinks - 1, ("sinks", index, self.rotary)
            turns = self.once(key, q, lambda: self._turns(span, rule, span.sink_positions, np.array(edge), q))
            sinks = [_anchors(k[:, :, : rule.sinks], v[:, :, : rule.sinks], *turns)]
        backend = self.backend(self.setting.backend, q, dropout, len(pinned))
        return backend.attend(q, k, v, rule, span.start, sinks + pinned, scale, dropout)

    def _pinned(self, index: int, rule: Rule, store: Store | None, k: Tensor, v: Tensor) -> list[Anchors]:
        """The pinned tokens that have left some query's window. Each query sees them in a row just before its own."""
        span, window = self.spans[index], rule.window
        assert window is not None
        cached, count = np.searchsorted(span.pins, [span.start, span.end - window]).tolist()
        if not count:
            return []

        def layout() -> tuple[Any, ...]:
            late = np.arange(span.start + rule.early_queries(span.start, span.length), span.end)
            left = np.searchsorted(span.pins, late - window, "right")
            bias = torch.from_numpy(np.where(np.arange(count) < left[:, None], 0, -np.inf).astype(np.float32))
            new = torch.from_numpy(span.pins[cached:count] - span.start).to(k.device)
            return new, *self._turns(span, rule, span.pin_positions[:, :count], window - 1 + left, k), bias.to(k.device)

        new, *rest = self.once(("pins", index, self.rotary), k, layout)
        k, v = k[:, :, new], v[:, :, new]
        if cached and store and store.pinned:
            k = torch.cat([store.pinned.keys[span.rows, :, : min(cached, count)], k], 2)
            v = torch.cat([store.pinned.values[span.rows, :, : min(cached, count)], v], 2)
        return [_anchors(k, v, *rest)]

    def _turns(
        self, span: Span, rule: Rule, keys_at: np.ndarray, queries_to: np.ndarray, like: Tensor
    ) -> tuple[Turn | None, Turn | None]:
        """Move the queries past the first `window + sinks` tokens to `queries_to`, and anchor `j` to `j`."""
        if self.rotary is None:
            return None, None
        late = span.positions[:, None, None, rule.early_queries(span.start, span.length) :]
        queries = Turn.by(self.rotary.shift(late[:1] if (late == late[:1]).all() else late, queries_to), like)
        if (keys_at == (home := np.arange(keys_at.shape[1]))).all():
            return queries, None
        return queries, Turn.by(self.rotary.shift(keys_at[:, None], home), like)

    def _input_rows(self, span: Span) -> np.ndarray:
        return np.arange(span.rows.start, span.rows.stop)[:, None] - self.first_row

    def _short_mask(self, batch: int, columns: int, like: Tensor) -> Tensor:
        document = np.full((batch, columns), -1)  # padding is a document of its own, so it stays finite
        for index, span in enumerate(self.spans):
            document[self._input_rows(span), span.columns] = index
        visible = self._visible(document[:, None, :, None] == document[:, None, None, :])
        return torch.from_numpy(visible).to(like.device)

    def _reads(self, rule: Rule, start: int, like: Tensor) -> slice | Tensor:
        """The slots of the cached tokens that token `start` sees, oldest first."""
        assert self.cache is not None
        if rule.window is None or rule.is_causal_for(start + 1):
            return slice(start)
        tokens = np.r_[: rule.sinks, start - rule.window + 1 : start]
        return torch.from_numpy(self.cache.ring(rule).slots(tokens)).to(like.device)

    def _writes(self, rule: Rule | None, like: Tensor) -> tuple[Tensor, ...]:
        """For each token that a store keeps: its row and column in the input, and its row and slot in the store.

        Without a rule, for the store of pinned tokens.
        """
        assert self.cache is not None
        writes = []
        for span in (span for span in self.spans if span.is_last):
            if rule is None:
                slots = ((span.pins >= span.start) & (span.pins < span.end)).nonzero()[0]
                tokens = span.pins[slots]
            else:
                ring, tokens = self.cache.ring(rule), np.arange(span.start, span.end)
                tokens = tokens[(tokens < ring.sinks) | (tokens >= span.end - ring.size)]
                slots = ring.slots(tokens)
            rows = self._input_rows(span)
            parts = np.broadcast_arrays(rows, span.columns[:, tokens - span.start], rows + self.first_row, slots)
            writes.append(np.stack(parts).reshape(4, -1))
        return torch.from_numpy(np.concatenate(writes, 1)).to(like.device).unbind()


def _anchors(k: Tensor, v: Tensor, queries: Turn | None, keys: Turn | None, bias: Tensor | None = None) -> Anchors:
    return Anchors(keys(k) if keys else k, v, queries, bias)
