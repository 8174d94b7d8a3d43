"""One call of a patched base model: check it, plan its attention, and run the stock code."""

import dataclasses
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..cache import WindowCache
from ..cache.state import BatchState, Placement
from ..cache.window import RecurrentStates
from ..errors import UnsupportedError
from .attachment import CACHE
from .plan import Plan
from .request import Request
from .schedule import Schedule, counted_step
from .spans import Continuation, SpanPlan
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
        may_be_captured = self.request.generation.replayer is not None and not self.request.may_read
        if may_be_captured or torch.compiler.is_compiling():  # a graph must serve any position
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
            is_prompt = (generation.has_drafts and not generation.has_begun) or not self.extent.columns
            self.cache.make_room(columns, keep if is_prompt else None)
        if keep and columns > 1:
            tokens = self.run_to_last_chunk(tokens, keep)
        is_replayed = generation.replayer is not None and request.is_regular_step
        output = generation.replayer.step(self) if is_replayed else self.read(tokens)
        if restart:
            output = restart.restore(output, request.keep)
            self.state, self.extent = restart.outer(self.state, self.extent)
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

    def run_to_last_chunk(self, tokens: Tokens, keep: int) -> Tokens:
        """Where only the last `keep` outputs are wanted: the tokens that are left to `read`."""
        return tokens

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
            goes_on = self._continuation(cache, slice(None), cached, self.state.counts)
            plan = SpanPlan(self.model, placement, before.widened(pins=cache.capacity.pins), goes_on)
        arguments = self._arguments(plan, tokens.inputs, placement)
        if self.attachment.spec.is_recurrent:
            arguments["attention_mask"] = None if tokens.real is None else tokens.real.long()
            if cache is not None:
                cache.is_torn, cache.recurrent = True, cache.recurrent or RecurrentStates(config=self.request.config)
                arguments[CACHE] = cache.recurrent
        output = self.forward(**arguments)
        plan.finish(output.last_hidden_state)
        if not plan.is_traced and plan.layers_run != self.attachment.softmax_layers:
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
