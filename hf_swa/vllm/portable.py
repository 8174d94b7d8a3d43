"""Windowed heads on any device and in any dtype: their pages are gathered for PyTorch's kernels."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.backends import backend, choose
from ..kernels.base import wide_dtype
from ..kernels.layout import Span
from ..kernels.memo import Memo
from ..kernels.parts import Parts
from ..kernels.portable import capped
from ..models.rotary import Rotation
from ..spec.layers import RotarySpec
from .window import FP8, WindowKernel, on_device, to_fp8

GATHERED = {"cpu": 2**13}  # tokens at a time, so that they stay in the processor's cache ...
MOST_GATHERED = 2**16  # ... or elsewhere take little memory
Run = Callable[[Any, Tensor, Tensor, Tensor], None]  # of a layer's `impl`, some queries, its cache and their output


class Plan(NamedTuple):
    places: Any  # of the new keys
    runs: list[tuple[slice, Run]]  # each for some of the step's tokens


class Gathered(NamedTuple):
    """For requests with one token each: the blocks with their sinks and then those with their windows."""

    blocks: Tensor  # [requests x columns]
    columns: np.ndarray  # [requests, columns]: which of its blocks that is; shorter rows go on past their last
    skipped: np.ndarray  # [requests, 1]: the blocks between the two
    turns: dict[RotarySpec | None, Rotation]  # of the sinks, to their distance


class PortableWindow(WindowKernel):
    """A page is laid out as [tokens, heads, key and value]."""

    @classmethod
    def takes(cls, cache_dtype: str, model_config: Any) -> bool:
        return cache_dtype in FP8

    def plan(self, batch: Any, starts: np.ndarray, lengths: np.ndarray) -> Plan:
        table, counts, first = batch.block_table_tensor, np.diff(starts), 0
        runs: list[tuple[slice, Run]] = []
        for is_step, alike in itertools.groupby(counts[counts > 0] == 1):  # padding is last
            stop = first + len(list(alike))
            runs += self.runs(is_step, table[first:stop], starts[first : stop + 1], lengths[first:stop])
            first = stop
        return Plan(self.places(batch.slot_mapping[: starts[-1]]), runs)

    def runs(
        self, is_step: bool, table: Tensor, starts: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[slice, Run]]:
        """For adjacent requests, of which all or none have one token."""
        keys = self.rule.keys(int(lengths.max())) + 2 * self.block
        size = max(GATHERED.get(table.device.type, MOST_GATHERED) // keys, 1) if is_step else 1
        for first in range(0, len(lengths), size):
            rows = slice(first, min(first + size, len(lengths)))
            tokens = slice(starts[rows.start], starts[rows.stop])
            if is_step:
                positions = lengths[rows, None].astype(np.int64) - 1
                yield tokens, self.steps(self._gathered(table[rows], positions), positions)
            else:
                yield tokens, self._chunk(table[first], int(tokens.stop - tokens.start), int(lengths[first]))

    def _gathered(self, table: Tensor, positions: np.ndarray) -> Gathered:
        last = positions // self.block
        skipped = ((positions - self.window + 1) // self.block - self.sink_blocks).clip(0)
        columns = np.arange(max((last - skipped).max() + 1, self.sink_blocks))
        columns = columns + skipped * (columns >= self.sink_blocks)
        blocks = table.gather(1, on_device(np.minimum(columns, last), table.device)).flatten()
        is_early = self.rule.is_causal_for(int(positions.max()) + 1)
        turns = {} if is_early else self.turns(on_device(positions[:, None], table.device))
        return Gathered(blocks, columns, skipped, {name: turn.inverse() for name, turn in turns.items()})

    def steps(self, gathered: Gathered, positions: np.ndarray) -> Run:
        keys = (gathered.columns[:, :, None] * self.block + np.arange(self.block)).reshape(len(positions), -1)
        is_seen = (keys <= positions) & ((positions - keys < self.window) | (keys < self.sinks))
        bias = on_device(np.where(is_seen, 0, -np.inf)[:, None, None], gathered.blocks.device).to(self.dtype)

        def run(impl: Any, q: Tensor, cache: Tensor, out: Tensor) -> None:
            k, v = self._entries(impl, self._pages(cache).index_select(0, gathered.blocks), len(q))
            if turn := gathered.turns.get(impl.rotary):
                k[:, : self.sinks] = turn.apply(k[:, : self.sinks])
            q = q.unflatten(1, (impl.num_kv_heads, -1))  # a KV head's query heads stand in for tokens
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            if impl.softmax.softcap:
                scores = capped(q @ k.mT * impl.scale, impl.softmax.softcap) + bias
                out.view(q.shape).copy_(scores.softmax(-1, wide_dtype(q)).to(v.dtype) @ v)
            else:
                out.view(q.shape).copy_(F.scaled_dot_product_attention(q, k, v, bias, scale=impl.scale))

        return run

    def _chunk(self, table: Tensor, count: int, end: int) -> Run:
        start, sinks, none = end - count, np.arange(min(self.sinks, end)), np.zeros((1, 0), np.int64)
        dropped, columns = start + 1 - self.rule.keys(start + 1), np.arange(count)[None]
        tokens = on_device(np.r_[sinks, len(sinks) + dropped : end], table.device)
        places = table[tokens // self.block].long(), tokens % self.block
        span = Span(slice(0, 1), start, columns, start + columns, sinks[None], none, none[0], True)
        parts = Memo()

        def run(impl: Any, q: Tensor, cache: Tensor, out: Tensor) -> None:
            kernels = backend(choose("auto", q.device, q.dtype, q.shape[2], 0.0, bool(impl.softmax.softcap)))
            maker = Parts(self.rule, self.rotaries.get(impl.rotary), start - dropped, 0, q.device)
            k, v = self.read(impl, cache, places)
            for part in parts.once(impl.rotary, lambda: maker.causal([span])):
                out[None][part.queries] = kernels.part(part, q[None][part.queries], k, v, impl.softmax)[0]

        return run

    def attend(self, plan: Plan, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
        self.write(layer.impl, cache, plan.places, k, v)
        for tokens, run in plan.runs:
            if tokens.stop - tokens.start == len(q):
                run(layer.impl, q, cache, out)
            else:
                run(layer.impl, q[tokens], cache, out[tokens])

    def places(self, slots: Tensor) -> Any:
        slots = slots.clamp(min=0)  # a trial run writes to the block that no request has
        return slots // self.block, slots % self.block

    def write(self, impl: Any, cache: Tensor, places: Any, k: Tensor, v: Tensor) -> None:
        new, fp8 = torch.cat([k, v], 2)[: len(places[0])], FP8.get(impl.kv_cache_dtype)
        self._pages(cache).index_put_(places, to_fp8(new, fp8).view(torch.uint8) if fp8 else new)

    def read(self, impl: Any, cache: Tensor, places: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """The keys and the values at these blocks and offsets, as [1, tokens, heads, width]."""
        return self._entries(impl, self._pages(cache)[places], 1)

    def _pages(self, cache: Tensor) -> Tensor:
        return cache.view(len(cache), self.block, cache.shape[1], -1)

    def _entries(self, impl: Any, stored: Tensor, rows: int) -> tuple[Tensor, ...]:
        if fp8 := FP8.get(impl.kv_cache_dtype):
            stored = stored.view(fp8).to(self.dtype)
        return stored.view(rows, -1, impl.num_kv_heads, 2, impl.head_size).unbind(3)
