"""One call of a patched base model: check it, plan its attention, and run the stock code."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from ..cache import WindowCache
from ..cache.state import BatchState, Placement
from ..cache.window import RecurrentStates
from ..errors import UnsupportedError
from ..kernels.layout import Layout
from . import prefill
from .attachment import CACHE
from .plan import Plan
from .request import Request
from .schedule import Schedule, counted_step
from .spans import Continuation, DeepEnough, SpanPlan, packed_layout
from .step import StepPlan
from .tokens import Tokens

HIGHEST: ContextVar[int | None] = ContextVar("no position of the running call is higher, if known", default=None)


class Call:
    """The stock `forward` never sees the keys and values of the cache; the plan carries them to each layer."""

    def __init__(self, request: Request, forward: Callable[..., Any]) -> None:
        self.request, self.forward, self.cache = request, forward, request.cache
        self.base, self.attachment = request.base, request.attachment
        self.model = self.attachment.attention(self.base, request.highest)
        self.state, self.extent = request.state, request.extent

    def run(self) -> Any:
        if torch.compiler.is_compiling() or self.request.generation.replayer is not None and not self.request.may_read:
            return self._run()
        token = HIGHEST.set(self.request.highest if isinstance(self.request.highest, int) else None)
        try:
            return self._run()
        finally:
            HIGHEST.reset(token)

    def _run(self) -> Any:
        request, generation = self.request, self.request.generation
        tokens, restart = request.tokens, request.restart
        keep, columns = restart.keep(request.keep) if restart else request.keep, tokens.first.shape[1]
        if self.cache is not None:
            is_prompt = generation.has_drafts and not generation.has_begun or not self.extent.columns
            self.cache.make_room(columns, keep if is_prompt else None)
        if keep and columns > 1 and self._may_split():
            tokens = self._run_to_last_chunk(tokens, keep)
        is_replayed = generation.replayer is not None and request.is_regular_step
        output = generation.replayer.step(self) if is_replayed else self.read(tokens)
        if restart:
            output, (self.state, self.extent) = (
                restart.restore(output, request.keep),
                restart.outer(self.state, self.extent),
            )
        self._warn_past_context()
        if self.cache is not None:
            self.cache.commit(self.state)
            if request.may_read:
                self.cache.is_past_switch = request.is_past_switch
            if self.cache.static_length is None:
                self.cache.extent = self.extent
            if request.cache is not None and len(output) == 1:
                output[CACHE] = self.cache
            elif request.cache is not None:  # slower, and keeps the fields in order
                output = dataclasses.replace(output, **{CACHE: self.cache})
        request.note_done(self.state)
        return output.to_tuple() if request.as_tuple else output

    def read(self, tokens: Tokens, longest: int | None = None) -> Any:
        """Run the stock code on the next columns of every row. A step may attend over `longest` slots."""
        before, cached, cache = self.state, self.extent.tokens, self.cache
        placement = self._advance(tokens)
        is_step = placement.indices.shape[1] == 1 and tokens.pinned is None
        plan: Plan
        if cache is not None and is_step and not (torch.is_grad_enabled() or self.base.training):
            plan = self._step(cache, tokens, before, placement, longest)
        elif cache is None:
            plan = SpanPlan(self.model, placement, before)
        else:
            before = before.widened(pins=cache.capacity.pins)
            plan = SpanPlan(
                self.model, placement, before, self._continuation(cache, slice(None), cached, self.state.counts)
            )
        arguments = self._arguments(plan, tokens.inputs, placement)
        if self.attachment.spec.is_recurrent:
            arguments["attention_mask"] = None if tokens.real is None else tokens.real.long()
            if cache is not None:
                cache.is_torn, cache.recurrent = True, cache.recurrent or RecurrentStates(config=self.request.config)
                arguments[CACHE] = cache.recurrent
        output = self.forward(**arguments)
        plan.finish(output.last_hidden_state)
        if not torch.compiler.is_compiling() and plan.layers_run != self.attachment.softmax_layers:
            raise UnsupportedError(
                f"only {plan.layers_run} of {self.attachment.softmax_layers} layers went through hf_swa's attention; "
                "something replaced or removed the others"
            )
        return dataclasses.replace(output, **{CACHE: None}) if CACHE in arguments else output

    def _step(
        self, cache: WindowCache, tokens: Tokens, before: BatchState, placement: Placement, longest: int | None
    ) -> StepPlan:
        if torch.compiler.is_compiling():
            return StepPlan(self.model, Schedule(placement, self.state, cache), cache, (0, cache.capacity.tokens))
        cache.share_stores(self.attachment.kinds)
        is_eager = longest is None  # and not about to be captured
        if is_eager and tokens.real is None and tokens.positions is None and cache.static_length is None:
            schedule = counted_step(cache, before, self.state)
        else:
            schedule = Schedule(placement, self.state, cache)
        # Bound by the host, a step before the graph would only wait for Triton's compiler.
        waits = is_eager and self.request.generation.replayer is not None
        model = self.model._replace(backend="auto") if waits else self.model
        return StepPlan(model, schedule, cache, (0, longest) if longest else (self.extent.fewest, self.extent.tokens))

    def _continuation(self, cache: WindowCache, rows: slice, cached: int, counts: Tensor) -> Continuation:
        return Continuation(cache, self.state.counts.shape[0], rows, cached, counts)

    def _advance(self, tokens: Tokens) -> Placement:
        placement, self.state, self.extent = self.request.advance(self.state, self.extent, tokens)
        if self.cache is not None:
            self.cache.reserve(self.extent.tokens, self.state.pins.shape[1])
        return placement

    def _arguments(self, plan: Plan, inputs: dict[str, Tensor], placement: Placement) -> dict[str, Any]:
        if "position_ids" not in inputs and not self.attachment.spec.first_position:
            inputs = {**inputs, "position_ids": placement.positions}
        mask = placement.indices >= 0 if self.attachment.table else None  # it is not read, but GPT-2 would warn
        stock = {"attention_mask": mask, "use_cache": False, "return_dict": True}
        return {**self.request.kwargs, **inputs, **stock, "swa_plan": plan}

    def _may_split(self) -> bool:
        option = self.request.option
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return False
        if option("output_hidden_states") or option("output_router_logits"):
            return False
        # With sharded weights, every process must run the same layers in the same order.
        return not (is_fsdp_managed_module(self.base) or is_deepspeed_zero3_enabled())

    def _run_to_last_chunk(self, tokens: Tokens, keep: int) -> Tokens:
        """Put whatever precedes the last chunk into the cache, and return that chunk."""
        (batch, columns), chunk = tokens.first.shape[:2], self.request.generation.chunk
        budget, is_recurrent = (
            chunk or prefill.chunk_tokens(tokens.first.device.type),
            self.attachment.spec.is_recurrent,
        )
        last = max(keep, chunk or budget // batch)
        if columns <= max(last + is_recurrent, budget // 4):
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
                plan = SpanPlan(self.model, piece, state._replace(counts=start), goes_on, depth)
                with contextlib.suppress(DeepEnough):
                    self.forward(**self._arguments(plan, {name: x[at] for name, x in head.inputs.items()}, piece))

    def _warn_past_context(self) -> None:
        attachment = self.attachment
        if torch.compiler.is_compiling() or attachment.has_warned or attachment.table:
            return
        if self.extent.position >= attachment.spec.context and attachment.has_full_heads:
            attachment.has_warned = True
            warnings.warn(
                f"the text has passed the {attachment.spec.context} tokens that this model was trained on. Its full "
                "heads now see distances that they never have, and quality may fall sharply; window every head for "
                "endless streams",
                stacklevel=2,
            )
