"""Windowed heads on a CPU, and wherever FlashAttention does not apply: their pages are gathered for PyTorch's kernels.

vLLM's CPU kernel gives no log-sum-exp to merge the sinks by. A page is laid out as [tokens, heads, key and value].
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.backends import backend, choose
from ..kernels.layout import Span
from ..kernels.parts import Part, Parts
from ..models.rotary import Rotation
from ..spec.layers import RotarySpec
from .window import FP8, WindowKernel, on_device, to_fp8

GATHERED = {"cpu": 2**13}  # tokens at a time, so that they stay in the processor's cache ...
MOST_GATHERED = 2**16  # ... or elsewhere take little memory


class Steps(NamedTuple):
    """Requests with one token each. Their sinks and windows are a batch."""

    tokens: slice
    blocks: Tensor
    bias: Tensor  # [requests, 1, 1, keys]
    turns: dict[RotarySpec | None, Rotation]  # of the sinks


class Chunk(NamedTuple):
    """One request's tokens."""

    tokens: slice
    keys: tuple[Tensor, Tensor]  # the block and the place in it of each
    parts: dict[RotarySpec | None, list[Part]]


class Plan(NamedTuple):
    places: tuple[Tensor, Tensor]  # of the new keys
    steps: list[Steps]
    chunks: list[Chunk]


class PortableWindow(WindowKernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_softcap = any(layer.softcap for layer in arguments[-1].model_config.hf_swa.layers)

    @classmethod
    def takes(cls, cache_dtype: str, model_config: Any) -> bool:
        return cache_dtype in FP8

    def plan(self, batch: Any, starts: np.ndarray, lengths: np.ndarray) -> Plan:
        table, counts = batch.block_table_tensor, np.diff(starts)
        slots = batch.slot_mapping[: starts[-1]].clamp(min=0)  # a trial run writes to the block that nobody has
        single = 0 if self.has_softcap else int(np.cumprod(counts == 1).sum())  # vLLM puts them first
        keys = min(self.window + self.sinks, int(lengths.max())) + 2 * self.block
        rows = max(GATHERED.get(table.device.type, MOST_GATHERED) // keys, 1)
        pieces = [slice(first, min(first + rows, single)) for first in range(0, single, rows)]
        return Plan(
            (slots // self.block, slots % self.block),
            [self._steps(piece, table[piece], lengths[piece, None] - 1) for piece in pieces],
            [
                self._chunk(slice(starts[row], starts[row + 1]), table[row], int(lengths[row]))
                for row in range(single, len(counts))
                if counts[row]
            ],
        )

    def _steps(self, tokens: slice, table: Tensor, positions: np.ndarray) -> Steps:
        last = positions // self.block
        skipped = ((positions - self.window + 1) // self.block - self.sink_blocks).clip(0)
        columns = np.arange((last - skipped).max() + 1)
        columns = columns + skipped * (columns >= self.sink_blocks)
        keys = (columns[:, :, None] * self.block + np.arange(self.block)).reshape(len(columns), -1)
        is_seen = (keys <= positions) & ((positions - keys < self.window) | (keys < self.sinks))
        bias = on_device(np.where(is_seen, 0, -np.inf)[:, None, None], table.device).to(self.dtype)
        blocks = table.gather(1, on_device(np.minimum(columns, last).astype(np.int64), table.device)).flatten()
        is_late = positions.max() >= self.window + self.sinks
        turns = self.turns(on_device(positions[:, None], table.device)) if is_late else {}
        return Steps(tokens, blocks, bias, {name: turn.inverse() for name, turn in turns.items()})

    def _chunk(self, tokens: slice, table: Tensor, end: int) -> Chunk:
        columns = np.arange(tokens.stop - tokens.start)[None]
        start, sinks, none = end - columns.size, np.arange(min(self.sinks, end)), np.zeros((1, 0), np.int64)
        dropped = start + 1 - self.rule.keys(start + 1)
        keys = on_device(np.r_[sinks, len(sinks) + dropped : end], table.device)
        span = Span(slice(0, 1), start, columns, start + columns, sinks[None], none, none[0], True)
        parts = {
            name: Parts(self.rule, self.rotaries.get(name), start - dropped, 0, table.device).causal([span])
            for name in (None, *self.rotaries)
        }
        return Chunk(tokens, (table[keys // self.block].long(), keys % self.block), parts)

    def attend(self, plan: Plan, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
        impl, (blocks, heads, block, _), width = layer.impl, cache.shape, q.shape[2]
        pages, fp8 = cache.view(blocks, block, heads, 2 * width), FP8.get(impl.kv_cache_dtype)
        new = torch.cat([k, v], 2)[: len(plan.places[0])]
        pages.index_put_(plan.places, to_fp8(new, fp8).view(torch.uint8) if fp8 else new)

        def read(entries: Tensor, rows: int) -> tuple[Tensor, ...]:
            """Keys and values, as [rows, tokens, heads, width]."""
            return (entries.view(fp8).to(q.dtype) if fp8 else entries).view(rows, -1, heads, 2, width).unbind(3)

        for tokens, gathered, bias, turns in plan.steps:
            keys, values = read(pages.index_select(0, gathered), len(bias))
            if turn := turns.get(impl.rotary):
                sinks = keys[:, : self.sinks]
                sinks.copy_(turn.apply(sinks))
            queries = q[tokens].unflatten(1, (heads, -1))  # a KV head's query heads stand in for tokens
            result = F.scaled_dot_product_attention(
                queries, keys.transpose(1, 2), values.transpose(1, 2), bias, scale=impl.scale
            )
            out[tokens].view(queries.shape).copy_(result)
        for tokens, places, parts in plan.chunks:
            kernels = backend(choose("auto", q.device, q.dtype, width, 0.0, bool(impl.softmax.softcap)))
            keys, values = read(pages[places], 1)
            for part in parts.get(impl.rotary, parts[None]):
                result = kernels.part(part, q[None, tokens][part.queries], keys, values, impl.softmax)[0]
                out[None, tokens][part.queries] = result
