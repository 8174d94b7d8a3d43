"""A call that reads a long prompt in chunks."""

import contextlib

import numpy as np
import torch
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from ..cache import WindowCache
from ..cache.state import BatchState, Placement
from ..kernels.layout import Layout
from . import prefill
from .call import Call
from .spans import DeepEnough, SpanPlan, packed_layout
from .tokens import Tokens


class ChunkedCall(Call):
    def _may_split(self) -> bool:
        option = self.request.option
        if option("output_hidden_states") or option("output_router_logits"):
            return False
        # With sharded weights, every process must run the same layers in the same order.
        return not (is_fsdp_managed_module(self.base) or is_deepspeed_zero3_enabled())

    def run_to_last_chunk(self, tokens: Tokens, keep: int) -> Tokens:
        """Put whatever precedes the last chunk into the cache, and return that chunk."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return tokens
        (batch, columns), chunk = tokens.first.shape[:2], self.request.generation.chunk
        budget = chunk or prefill.chunk_tokens(tokens.first.device.type)
        is_recurrent = self.attachment.spec.is_recurrent
        last = max(keep, chunk or budget // batch)
        if columns <= max(last + is_recurrent, budget // 4) or not self._may_split():
            return tokens
        # What is refused is refused before anything is written, and the storage grows once.
        _, state, extent = self.request.advance(self.state, self.extent, tokens)
        self.cache = WindowCache(self.attachment.stored) if self.cache is None else self.cache
        self.cache.reserve(extent.tokens, state.pins.shape[1])
        self.state, cut = self.state.widened(pins=state.pins.shape[1]), columns - last
        if is_recurrent:  # whose state needs every token, and which would ignore the mask of a single column
            for part in np.array_split(np.arange(cut), max(cut // max(last, 2), 1)):
                self.read(tokens.columns(int(part[0]), int(part[-1]) + 1))
        else:
            self._prefill(self.cache, tokens, cut, columns - keep, budget)
        return tokens.columns(cut)

    def _prefill(self, cache: WindowCache, tokens: Tokens, cut: int, wanted: int, budget: int) -> None:
        """Put the columns before `cut` into the cache, as far as the outputs from column `wanted` on need them."""
        before, head = self.state, tokens.columns(0, cut)
        placement = self._advance(head)
        spans = Layout(packed_layout(placement, before).numpy(), cut, before.sinks).spans
        if tokens.pinned is not None:  # every later token reads a pinned one, at every layer
            wanted = min([wanted, *(cut + tokens.pinned[:, cut:].any(0).nonzero()[:1, 0]).tolist()])
        after = (
            [wanted - cut] * len(before.counts) if tokens.real is None else tokens.real[:, cut:wanted].sum(1).tolist()
        )
        needs = prefill.reach(self.attachment.layers, self.attachment.sources, slack=cache.capacity.room + 1)
        for span in (span for span in spans if span.is_last):
            size = self.request.generation.chunk or max(budget // span.height, prefill.MIN_COLUMNS)
            whole, rows = int(max([before.sinks, *(span.pins[-1:] + 1)])), span.rows
            state = BatchState(*(x[rows] for x in self.state))
            columns = torch.from_numpy(span.columns).to(state.counts.device)
            batch = torch.arange(rows.start, rows.stop, device=columns.device)[:, None]
            for first, stop, depth in prefill.pieces(span, min(after[rows]), needs, whole, size):
                at, start = (batch, columns[:, first:stop]), torch.full_like(state.counts, span.start + first)
                piece = Placement(*(None if x is None else x[at] for x in placement))  # type: ignore[arg-type]
                goes_on = self._continuation(cache, rows, span.start + first, start + (stop - first))
                plan = SpanPlan(self.model, piece, state.but(counts=start), goes_on, depth)
                with contextlib.suppress(DeepEnough):
                    self.forward(**self._arguments(plan, {name: x[at] for name, x in head.inputs.items()}, piece))
