"""From a rule and the spans of a call to the few kernel calls that compute them.

The first `window + sinks` queries of a document are plainly causal. The later ones see a band, and anchors beyond it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.rotary import Rotary, Rotation
from ..spec.pattern import Rule
from .layout import Span

HIDDEN = -1e30  # as a bias; finite, as it may hide every key of a set
Selection = tuple[slice, slice] | tuple[Tensor, Tensor]  # of [batch, columns, ...], giving [rows, tokens, ...]


class Packing(NamedTuple):
    """Several sequences in one row: where each begins among the queries and among the keys, and the longest."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


class Mask(NamedTuple):
    """The last query stands at the last key. Each sees `left` keys before its own and `right` after; None is all."""

    left: int | None = None
    right: int | None = None
    bias: Tensor | None = None  # [queries, keys], float32
    packing: Packing | None = None


class Anchors(NamedTuple):
    """Keys beyond the band that share its softmax: sinks, pinned tokens, or an encoder's global tokens."""

    queries: slice  # of the part's
    keys: Selection
    mask: Mask
    query_rotation: Rotation | None = None
    key_rotation: Rotation | None = None


class Part(NamedTuple):
    queries: Selection
    keys: Selection
    mask: Mask
    anchors: Sequence[Anchors] = ()
    replaces: bool = False  # what an earlier part computed for these queries


class _Block(NamedTuple):
    rows: slice
    queries: np.ndarray  # [rows, tokens]: their columns
    keys: np.ndarray


class Parts:
    """The keys' columns are `past` cached ones, as `Store.past` gives them, and then the call's own."""

    def __init__(self, rule: Rule, rotary: Rotary | None, past: int, pin_slots: int, device: torch.device) -> None:
        self.rule, self.rotary, self.past, self.device = rule, rotary, past, device
        self.pin_slots = pin_slots * rule.pins

    def causal(self, spans: list[Span]) -> list[Part]:
        """Several spans are packed into the same parts."""
        rule, parts = self.rule, []
        early = [
            self._block(span, slice(count), np.arange(span.start + count))
            for span in spans
            if (count := rule.early_queries(span.start, span.length))
        ]
        if early:
            parts.append(self._part(early, None, 0))
        if rule.window is None or not (late := [span for span in spans if not rule.is_causal_for(span.end)]):
            return parts
        bands, anchors, done = [], [], 0
        for span in late:
            queries = self._late(span)
            bands.append(self._block(span, queries, np.arange(span.start + queries.start - rule.window + 1, span.end)))
            if rule.pins:
                anchors += self._pins(span, rule.window, bands[-1], done, len(late) > 1)
            done += bands[-1].queries.size
        if rule.sinks:
            anchors.append(self._sinks(late, rule.window))
        return [*parts, self._part(bands, rule.window - 1, 0)._replace(anchors=anchors)]

    def earlier(self, spans: list[Span]) -> list[tuple[Selection, slice, int]]:
        """The queries that go on from cached tokens, their rows, and the number of those tokens."""
        return [(self._select([(span.rows, span.columns)]), span.rows, span.start) for span in spans if span.start]

    def two_sided(self, spans: list[Span]) -> list[Part]:
        """An encoder's window lies on both sides, and global tokens see and are seen by every token."""
        whole = [_Block(span.rows, span.columns, span.columns) for span in spans]
        if self.rule.window is None or max(span.length for span in spans) <= self.rule.window // 2 + 1:
            return [self._part(whole, None, None)]
        half, anchors, marked, done = self.rule.window // 2, [], [], 0
        for span, block in zip(spans, whole, strict=True):
            tokens = np.r_[: min(self.rule.sinks, span.length), span.pins].astype(np.int64)
            if len(tokens) and span.length > half + 1:
                marked.append(block._replace(queries=span.columns[:, tokens]))
                beyond = (torch.arange(span.length, device=self.device)[:, None] - self._tensor(tokens)).abs() > half
                anchors += self._masked(block._replace(keys=marked[-1].queries), beyond, done, len(spans) > 1)
            done += span.columns.size
        parts = [self._part(whole, half, half)._replace(anchors=anchors)]
        return parts + [self._part(marked, None, None)._replace(replaces=True)] if marked else parts

    def _late(self, span: Span) -> slice:
        return slice(self.rule.early_queries(span.start, span.length), None)

    def _block(self, span: Span, queries: slice, tokens: np.ndarray) -> _Block:
        dropped = max(span.start + 1 - self.rule.keys(span.start + 1), 0)
        cached = self.pin_slots + np.where(tokens < self.rule.sinks, tokens, tokens - dropped)
        new = self.past + span.columns[:, (tokens - span.start).clip(0)]
        return _Block(span.rows, span.columns[:, queries], np.where(tokens < span.start, cached, new))

    def _sinks(self, spans: list[Span], window: int) -> Anchors:
        """Queries move to position `window + sinks - 1`, and sink `j` to `j`."""
        sinks = np.arange(self.rule.sinks)
        part = self._part([self._block(span, self._late(span), sinks) for span in spans], None, None)
        queries = _joined([span.positions[:, self._late(span)] for span in spans])
        keys = _joined([span.sink_positions for span in spans])
        home = np.resize(sinks, keys.shape[1])
        rotations = self._rotation(queries, np.array([window + len(sinks) - 1])), self._rotation(keys, home)
        return Anchors(slice(None), part.keys, part.mask, *rotations)

    def _pins(self, span: Span, window: int, band: _Block, done: int, is_packed: bool) -> list[Anchors]:
        """The pinned tokens that have left a query's window stand in a row just before it."""
        pins = span.pins[span.pins < span.end - window]
        if not len(pins):
            return []
        order, queries = np.arange(len(pins)), self._late(span)
        left = np.searchsorted(pins, np.arange(span.start, span.end)[queries] - window, "right")
        block = band._replace(keys=np.where(pins < span.start, order, self._block(span, queries, pins).keys))
        found = self._masked(block, self._tensor(order) < self._tensor(left)[:, None], done, is_packed)
        rows = [slice(row, row + 1) for row in range(span.height)] if is_packed else [slice(None)]
        return [
            anchors._replace(
                query_rotation=self._rotation(span.positions[row, queries], window - 1 + left),
                key_rotation=self._rotation(span.pin_positions[row, : len(pins)], order),
            )
            for anchors, row in zip(found, rows, strict=True)
        ]

    def _masked(self, block: _Block, visible: Tensor, done: int, is_packed: bool) -> list[Anchors]:
        """No kernel packs sequences under a bias, so in a packed part each row, from query `done` on, has its own."""
        mask, count = Mask(bias=torch.where(visible, 0, HIDDEN).float()), block.queries.shape[1]
        if not is_packed:
            return [Anchors(slice(None), self._select([(block.rows, block.keys)]), mask)]
        rows = [(slice(row, row + 1), keys[None]) for row, keys in enumerate(block.keys, block.rows.start)]
        return [
            Anchors(slice(done + n * count, done + (n + 1) * count), self._select([row]), mask)
            for n, row in enumerate(rows)
        ]

    def _part(self, blocks: list[_Block], left: int | None, right: int | None) -> Part:
        packing = None
        if len(blocks) > 1:
            sizes = np.array([(x.queries.shape[1], x.keys.shape[1]) for x in blocks for _ in x.queries])
            queries, keys = (self._tensor(np.r_[0, each.cumsum()].astype(np.int32)) for each in sizes.T)
            packing = Packing(queries, keys, *sizes.max(0).tolist())
        selections = self._select([x[:2] for x in blocks]), self._select([(x.rows, x.keys) for x in blocks])
        return Part(*selections, Mask(left, right, None, packing))

    def _select(self, blocks: list[tuple[slice, np.ndarray]]) -> Selection:
        """Slices, which copy nothing, where that is possible."""
        rows, columns = blocks[0]
        first, count = int(columns[0, 0]), columns.shape[1]
        if len(blocks) == 1 and (columns == np.arange(first, first + count)).all():
            return rows, slice(first, first + count)
        of_each = [np.arange(rows.start, rows.stop)[:, None].repeat(at.shape[1], 1) for rows, at in blocks]
        return self._tensor(_joined(of_each)), self._tensor(_joined([at for _, at in blocks]))

    def _rotation(self, source: np.ndarray, target: np.ndarray) -> Rotation | None:
        """Moves [rows, tokens, heads, width] from the positions `source` to `target`."""
        if self.rotary is None or (source == target).all():
            return None
        source = source[:1] if (source == source[:1]).all() else source
        return self.rotary.rotation(
            (self.rotary.angles(self._tensor(target)) - self.rotary.angles(self._tensor(source)))[:, :, None]
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([array.ravel() for array in arrays])[None]
