"""Windowed heads through vLLM's CPU kernel, which is several times as fast as PyTorch's on few queries.

It gives no log-sum-exp to merge the sinks by. So a step copies its blocks, writes the sinks just before the window, and
takes both for one wider window. A chunk past the window goes the portable way.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import _cpu_ops as ops

from ..kernels.base import rotated
from ..kernels.memo import Memo
from .portable import Gathered, PortableWindow, Run

ISA, MULTIPLE = "vec", 32  # the kernel that every processor has, and what its blocks and head widths are multiples of


def _halves(pages: Tensor) -> tuple[Tensor, ...]:
    """The keys and the values as the kernel takes them."""
    return pages.view(*pages.shape[:2], 2, pages.shape[2], -1).unbind(2)


def _by_token(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Those as [blocks, tokens, heads, width]. A head's keys really lie as [width, tokens]."""
    blocks, heads, tokens, width = keys.shape
    return keys.view(blocks, heads, width, tokens).permute(0, 3, 1, 2), values.transpose(1, 2)


class CpuWindow(PortableWindow):
    _scratch = torch.empty(0)  # for the copies, of one layer and a few requests at a time

    def runs(
        self, is_step: bool, table: Tensor, starts: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[slice, Run]]:
        if self.rule.is_causal_for(int(lengths.max())):
            yield self._causal(table, starts, lengths)
        elif is_step:
            yield from super().runs(is_step, table, starts, lengths)
        else:
            for row, (first, stop) in enumerate(itertools.pairwise(starts)):
                start, own = lengths[row] - (stop - first), table[row : row + 1]
                edge = first + self.rule.early_queries(start, stop - first)
                if edge > first:
                    yield self._causal(own, np.array([first, edge]), np.array([start + edge - first]))
                if edge < stop:
                    yield from super().runs(is_step, own, np.array([edge, stop]), lengths[row : row + 1])

    def _causal(self, table: Tensor, starts: np.ndarray, lengths: np.ndarray) -> tuple[slice, Run]:
        """Queries that see all before them, on the pages themselves."""
        call = self._kernel(table, starts - starts[0], lengths)
        return slice(starts[0], starts[-1]), lambda impl, q, cache, out: call(impl, q, _halves(cache), out)

    def steps(self, gathered: Gathered, positions: np.ndarray) -> Run:
        (rows, columns), each, copies = gathered.columns.shape, min(self.sinks, self.block), Memo()
        lengths = positions + 1 - gathered.skipped * self.block
        table = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
        call, sinks = self._kernel(table, np.arange(rows + 1), lengths[:, 0]), np.arange(self.sink_blocks * each)
        firsts = np.arange(rows)[:, None] * columns * self.block + (lengths - self.window - self.sinks).clip(0)
        slots = torch.from_numpy(np.where(sinks < self.sinks, firsts + sinks, -1).ravel())
        turns = {
            name: turn._replace(cos=turn.cos[:, None], sin=turn.sin[:, None]) for name, turn in gathered.turns.items()
        }

        def views(cache: Tensor) -> tuple[Any, ...]:
            if len(self._scratch) < (size := rows * columns * cache[0].numel()):
                self._scratch = cache.new_empty(size)
            pages = self._scratch[:size].view(-1, *cache.shape[1:])
            stored = [x.unflatten(0, (rows, columns))[:, : self.sink_blocks, :each] for x in _by_token(*_halves(pages))]
            moved = cache.new_empty(2, *stored[0].shape)
            return pages, _halves(pages), stored, moved.unbind(), moved.flatten(1, 3).unbind()

        def run(impl: Any, q: Tensor, cache: Tensor, out: Tensor) -> None:
            pages, halves, stored, moved, flat = copies.once(impl.num_kv_heads, lambda: views(cache))
            torch.index_select(cache, 0, gathered.blocks, out=pages)
            if self.sinks:
                moved[0].copy_(rotated(stored[0], turns.get(impl.rotary)))
                moved[1].copy_(stored[1])
                ops.cpu_attn_reshape_and_cache(*flat, *halves, slots, ISA)
            call(impl, q, halves, out)

        return run

    def _kernel(self, table: Tensor, starts: np.ndarray, lengths: np.ndarray) -> Any:
        edges, counts = (torch.from_numpy(x.astype(np.int32)) for x in (starts, lengths))
        window, schedules = self.window + self.sinks, Memo()

        def schedule(impl: Any) -> Tensor:
            shape = len(counts), impl.num_heads, impl.num_kv_heads, impl.head_size
            return ops.cpu_attn_get_scheduler_metadata(*shape, counts, self.dtype, edges, True, window, ISA, True)

        def call(impl: Any, q: Tensor, halves: tuple[Tensor, ...], out: Tensor) -> None:
            work, softcap = schedules.once(impl.num_heads, lambda: schedule(impl)), impl.softmax.softcap or 0.0
            ops.cpu_attention_with_kv_cache(
                q, *halves, out, edges, counts, impl.scale, True, None, window, table, softcap, work, None
            )

        return call

    def places(self, slots: Tensor) -> Tensor:
        return slots

    def write(self, impl: Any, cache: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
        ops.cpu_attn_reshape_and_cache(k, v, *_halves(cache), places, ISA)

    def read(self, impl: Any, cache: Tensor, places: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        return tuple(x[places].contiguous()[None] for x in _by_token(*_halves(cache)))
