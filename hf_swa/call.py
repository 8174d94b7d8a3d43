"""One call of a patched base model: check it, plan its attention, and run the stock code."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from .attachment import CACHE, CACHE_NAMES, CHECKPOINTING_NAMES, Attachment
from .attention.encoder import EncoderPlan
from .attention.plan import DeepEnough, Plan, SpanPlan
from .attention.step import StepPlan
from .cache import RecurrentStates, WindowCache
from .errors import UnsupportedError
from .layout import Ledger
from .runtime import endless, prefill
from .runtime.graph import Replayer
from .tokens import Tokens, read_mask, read_pins, take_inputs


def _recomputes_layers(base: Any) -> bool:
    return any(vars(module).get(name) for module in base.modules() for name in CHECKPOINTING_NAMES)


class Call:
    """The stock `forward` never sees the keys and values of the cache; the plan carries them to each layer."""

    def __init__(
        self, base: Any, attachment: Attachment, forward: Callable[..., Any], kwargs: dict[str, Any], pins: Any
    ) -> None:
        self.base, self.attachment, self.forward, self.kwargs = base, attachment, forward, kwargs
        self.setting, self.sinks = attachment.setting(base), attachment.pattern.sinks
        self.is_encoder, self.is_recurrent = attachment.family.encoder, attachment.is_recurrent
        self.keep: int = kwargs.pop("swa_keep", 0)
        self.chunk: int | None = kwargs.pop("swa_chunk", None)
        self.is_assistant: bool = kwargs.pop("swa_is_assistant", False)
        self.replayer: Replayer | None = kwargs.pop("swa_replayer", None)
        self.as_tuple = kwargs.pop("return_dict", base.config.return_dict) is False
        self.restart: endless.Restart | None = None
        self._refuse_unsupported()
        inputs = take_inputs(kwargs)
        given = next(iter([cache for name in CACHE_NAMES if (cache := kwargs.pop(name, None)) is not None]), None)
        self.cache = self._take_cache(given)
        self.returns_cache = self.cache is not None
        self.tokens = self._read_tokens(inputs, pins)
        if self.is_recurrent:
            self._check_recurrent()
        if attachment.family.rotary:
            self._warn_past_context()
        else:
            self._fit_table(continues=given is not None and self.returns_cache)

    def _option(self, name: str) -> Any:
        value = self.kwargs.get(name)
        return getattr(self.base.config, name, None) if value is None else value

    def _refuse_unsupported(self) -> None:
        if self._option("output_attentions"):
            raise UnsupportedError("a patched model has no output_attentions: it never forms the attention matrix")
        if self._option("is_causal") is self.is_encoder:
            raise UnsupportedError(f"a patched model keeps its own direction, so it has no is_causal={self.is_encoder}")

    def _take_cache(self, given: Any) -> WindowCache | None:
        if self.is_encoder:
            return None
        cache = None if given is None else WindowCache.adopt(given, self.setting.layers)
        if self.base.training and torch.is_grad_enabled() and _recomputes_layers(self.base):
            if cache and cache.get_seq_length():
                raise UnsupportedError("a cache cannot be continued under gradient checkpointing")
            return None
        return WindowCache(self.setting.layers) if cache is None and self._option("use_cache") else cache

    def _read_tokens(self, inputs: dict[str, Tensor], pins: Any) -> Tokens:
        """Also sets `ledger` to what the batch has seen before them."""
        batch, columns = next(iter(inputs.values())).shape[:2]
        self.ledger = (self.cache.ledger if self.cache else Ledger()).for_batch(batch)
        seen, has_positions = self.ledger.columns, "position_ids" in inputs
        resent = self.cache and self.cache.expects_prompt and has_positions and columns > seen > 0
        if resent and not inputs["position_ids"][:, 0].any():
            inputs, columns = {name: value[:, seen:] for name, value in inputs.items()}, columns - seen
        real = np.ones((batch, columns), dtype=bool)
        if (mask := self.kwargs.pop("attention_mask", None)) is not None:
            real = read_mask("attention_mask", mask, batch, seen, columns)
            # An assistant's mask is guessed anew for each draft, and hides any pad token that was generated.
            if real.shape[1] > columns and not self.is_assistant:
                self.ledger = self.ledger.follow_mask(real[:, :seen])
            real = real[:, -columns:]
        offset = self.attachment.family.first_position(self.base.config)
        positions = inputs["position_ids"].cpu().numpy() if has_positions else self.ledger.next_positions(real)
        if has_positions and offset:  # a caller may count from 0 all the same
            positions = positions - positions.min(1, keepdims=True, where=real, initial=offset)
        has_drafts = bool(self.cache and self.cache.expects_prompt)
        tokens = Tokens(inputs, real, positions, read_pins(pins, self.ledger, columns, self.sinks, has_drafts))
        return tokens if has_positions or offset else tokens.at(positions)  # with an offset, the model counts itself

    def _check_recurrent(self) -> None:
        """Linear-attention layers carry one state through a row, which can neither start again nor skip a column."""
        after = self.tokens.enter(self.ledger, self.sinks)[1]
        was_rewound = self.cache and self.ledger.columns and self.ledger != self.cache.ledger
        only_padding = self.tokens.real.shape[1] == 1 and not all(row.tokens for row in after.rows)
        if (
            was_rewound
            or only_padding
            or any(row.first_column or any(a > 0 and b < after.columns for a, b in row.padding) for row in after.rows)
        ):
            raise UnsupportedError(
                "this model's linear-attention layers cannot separate packed documents, or skip padding within a text"
            )

    def _warn_past_context(self) -> None:
        attachment, context = self.attachment, self.base.config.max_position_embeddings
        if not attachment.has_warned and self.tokens.positions.max() >= context and attachment.has_full_heads:
            attachment.has_warned = True
            warnings.warn(
                f"the text has passed the {context} tokens that this model was trained on. Its full heads now see "
                "distances that they never have, and quality may fall sharply; window every head for endless streams",
                stacklevel=2,
            )

    def _fit_table(self, continues: bool) -> None:
        """Keep the positions within a learned table, reading the latest tokens again where they run out."""
        tokens, pattern, config = self.tokens, self.attachment.pattern, self.base.config
        table = config.max_position_embeddings - self.attachment.family.first_position(config)
        last = int(tokens.positions.max())
        if any(dropped := [row.dropped for row in self.ledger.rows]):
            same_document = ((tokens.positions == 0) & tokens.real).cumsum(1) == 0
            tokens = tokens.at((tokens.positions - np.array(dropped)[:, None] * same_document).clip(0) * tokens.real)
        if self.cache and self.attachment.is_endless and tokens.inputs.keys() == {"input_ids", "position_ids"}:
            tokens.ids = tokens.inputs["input_ids"].cpu().numpy()
        self.tokens = tokens
        if tokens.positions.max() < table:
            return
        obstacles = {
            "a window does not extend it": self.is_encoder,
            "going on needs every head windowed, and window + sinks below that": not self.attachment.is_endless,
            "only generate, or a call that continues a cache, can go on": not continues,
            "going on needs input_ids, without token_type_ids": tokens.ids is None,
            "pinned tokens cannot go on past it": tokens.pinned is not None or any(r.pins for r in self.ledger.rows),
            "assisted decoding cannot go on past it": self.cache and self.cache.recording_from is not None,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise endless.refuse(last, table, reason)
        assert tokens.ids is not None
        self.restart = restart = endless.Restart(self.ledger, tokens.ids, tokens.real, tokens.positions, pattern, table)
        inputs = {"input_ids": torch.from_numpy(restart.ids).to(tokens.device)}
        self.tokens = Tokens(inputs, restart.real, restart.positions, None, restart.ids).at(restart.positions)

    def _arguments(self, plan: Plan, inputs: dict[str, Tensor]) -> dict[str, Any]:
        # The mask is not read; without one, GPT-2 warns about padding.
        stock = {"attention_mask": inputs.get("position_ids"), "use_cache": False, "return_dict": True}
        return {**self.kwargs, **inputs, **stock, "swa_plan": plan}

    def _next(self, tokens: Tokens) -> dict[str, Any]:
        """The stock arguments for the next columns of every row."""
        spans, self.ledger = tokens.enter(self.ledger, self.sinks)
        is_step = tokens.real.shape[1] == 1 and tokens.real.all() and tokens.pinned is None
        self.plan: Plan
        if self.cache and is_step and not (torch.is_grad_enabled() or self.base.training):
            self.plan = StepPlan(self.setting, self.cache, self.ledger, tokens.positions)
        else:
            self.plan = (EncoderPlan if self.is_encoder else SpanPlan)(self.setting, self.cache, self.ledger, spans)
        arguments = self._arguments(self.plan, tokens.inputs)
        if self.is_recurrent:
            arguments["attention_mask"] = torch.from_numpy(tokens.real).to(tokens.device).long()
            if self.cache:
                self.cache.is_torn = True
                arguments[CACHE] = self.cache.recurrent = self.cache.recurrent or RecurrentStates(
                    config=self.base.config
                )
        return arguments

    def run_to_last_chunk(self) -> dict[str, Any]:
        """Run whatever precedes the last chunk, and return the stock arguments for that one."""
        keep = self.restart.keep(self.keep) if self.restart else self.keep
        batch, columns = self.tokens.real.shape
        if self.cache:
            self.cache.make_room(columns, keep)
        budget = self.chunk or prefill.chunk_tokens(self.tokens.device.type)
        last = max(keep, self.chunk or budget // batch)
        if not keep or columns <= max(last + self.is_recurrent, budget // 4) or not self._may_split():
            return self._next(self.tokens)
        if self.tokens.pinned is not None:
            self.tokens.enter(self.ledger, self.sinks)  # too many pins are refused before anything is written
        self.cache, cut = self.cache or WindowCache(self.setting.layers), columns - last
        if self.is_recurrent:  # whose state needs every token, and which would ignore the mask of a single column
            for part in np.array_split(np.arange(cut), max(cut // max(last, 2), 1)):
                self.forward(**self._next(self.tokens.columns(part[0], part[-1] + 1)))
        else:
            self._prefill(self.cache, cut, columns - keep, budget)
        return self._next(self.tokens.columns(cut))

    def _prefill(self, cache: WindowCache, cut: int, wanted: int, budget: int) -> None:
        """Put the columns before `cut` into the cache, as far as the outputs from column `wanted` on need them."""
        tokens = self.tokens
        spans, self.ledger = tokens.columns(0, cut).enter(self.ledger, self.sinks)
        if tokens.pinned is not None:  # every later token reads a pinned one, at every layer
            wanted = min([wanted, *(cut + tokens.pinned[:, cut:].nonzero()[1])])
        after = tokens.real[:, cut:wanted].sum(1)
        needs = prefill.reach(self.setting.layers, slack=cache.room + 1)
        for span in (span for span in spans if span.is_last):
            size = self.chunk or max(budget // span.height, prefill.MIN_COLUMNS)
            whole = int(max([self.sinks, *(span.pins[-1:] + 1)]))
            for piece, depth in prefill.pieces(span, int(after[span.rows].min()), needs, whole, size):
                offset = piece.start - span.start
                at = np.arange(len(after))[span.rows, None], span.columns[:, offset : offset + piece.length]
                plan = SpanPlan(self.setting, cache, self.ledger, [piece], span.rows.start, depth)
                with contextlib.suppress(DeepEnough):
                    self.forward(**self._arguments(plan, {name: value[at] for name, value in tokens.inputs.items()}))

    def _may_split(self) -> bool:
        if torch.is_grad_enabled() or self._option("output_hidden_states") or self._option("output_router_logits"):
            return False
        # With sharded weights, every process must run the same layers in the same order.
        return not (is_fsdp_managed_module(self.base) or is_deepspeed_zero3_enabled())

    def finish(self, output: Any) -> Any:
        if self.plan.layers_run != (expected := sum(map(bool, self.setting.layers))):
            raise UnsupportedError(
                f"only {self.plan.layers_run} of {expected} layers went through hf_swa's attention; "
                "something replaced or removed the others"
            )
        if self.restart:
            output, self.ledger = self.restart.restore(output, self.keep), self.restart.ledger(self.ledger)
        if self.cache:
            self.cache.commit(self.ledger)
            self.cache.expects_prompt = False
            output = dataclasses.replace(output, **{CACHE: self.cache if self.returns_cache else None})
        return output.to_tuple() if self.as_tuple else output
