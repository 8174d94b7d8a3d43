"""The wrappers around a patched model's `forward`: check the call, plan its attention, and run the stock code."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from .attachment import CACHE, CACHE_NAMES, CHECKPOINTING_NAMES, Attachment, attachment_of
from .attention.plan import DeepEnough, Plan, SpanPlan
from .attention.step import StepPlan
from .cache import WindowCache
from .checkpoint import adapters
from .errors import InputError, UnsupportedError
from .generation import prefill
from .generation.graph import Replayer
from .generation.products import fast_products
from .layout import Ledger

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


def head_forward(model: Any, forward: Callable[..., Any], /, **kwargs: Any) -> Any:
    """What needs the head: which logits are wanted, its adapters' marks, and its share of the linear layers."""
    if attachment_of(model.base_model) is None:
        return forward(**kwargs)
    if model.training and not torch.compiler.is_compiling():
        adapters.mark(adapters.configs_of(model), model)
    keep = kwargs.get("logits_to_keep")
    if isinstance(keep, int) and keep > 0 and kwargs.get("labels") is None:
        kwargs["swa_keep"] = keep
    with fast_products(model):
        return forward(**kwargs)


def base_forward(base: Any, forward: Callable[..., Any], /, **kwargs: Any) -> Any:
    attachment = attachment_of(base)
    if attachment is None or "swa_plan" in kwargs:
        return forward(**kwargs)
    call, last = _prepare(base, attachment, forward, kwargs)
    return _finish(call, _replay(call, last) if call.replayer else forward(**last))


@torch.compiler.disable
def _prepare(base: Any, attachment: Attachment, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    call = Call(base, attachment, forward, kwargs)
    return call, call.run_to_last_chunk()


@torch.compiler.disable
def _replay(call: "Call", arguments: dict[str, Any]) -> Any:
    if call.replayer and isinstance(call.plan, StepPlan):
        return call.replayer.step(call.plan, call.forward, arguments)
    return call.forward(**arguments)


@torch.compiler.disable
def _finish(call: "Call", output: Any) -> Any:
    return call.finish(output)


def _recomputes_layers(base: Any) -> bool:
    return any(vars(module).get(name) for module in base.modules() for name in CHECKPOINTING_NAMES)


class Call:
    """One call of a base model. The stock `forward` never sees the cache; the plan carries it to each layer."""

    def __init__(self, base: Any, attachment: Attachment, forward: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.base, self.attachment, self.forward, self.kwargs = base, attachment, forward, kwargs
        self.setting = attachment.setting(base)
        self.keep: int = kwargs.pop("swa_keep", 0)
        self.chunk: int | None = kwargs.pop("swa_chunk", None)
        self.is_assistant: bool = kwargs.pop("swa_is_assistant", False)
        self.replayer: Replayer | None = kwargs.pop("swa_replayer", None)
        self.as_tuple = kwargs.pop("return_dict", base.config.return_dict) is False
        self._refuse_unsupported()
        self.inputs = {name: value for name in PER_TOKEN if (value := kwargs.pop(name, None)) is not None}
        tokens = self.inputs.get("input_ids", self.inputs.get("inputs_embeds"))
        if tokens is None or tokens.ndim != (2 if "input_ids" in self.inputs else 3) or not tokens.numel():
            raise InputError("pass input_ids of shape [batch, tokens], or inputs_embeds, with at least one token")
        self.device = tokens.device
        self.cache = self._take_cache()
        self.returns_cache = self.cache is not None
        self.ledger = (self.cache.ledger if self.cache else Ledger()).for_batch(len(tokens))
        self._read_layout(*tokens.shape[:2])

    def _option(self, name: str) -> Any:
        value = self.kwargs.get(name)
        return getattr(self.base.config, name, None) if value is None else value

    def _refuse_unsupported(self) -> None:
        if self._option("output_attentions"):
            raise UnsupportedError("a patched model has no output_attentions: it never forms the attention matrix")
        if self._option("is_causal") is False:
            raise UnsupportedError("a patched model does not compute bidirectional attention (is_causal=False)")

    def _take_cache(self) -> WindowCache | None:
        given = [cache for name in CACHE_NAMES if (cache := self.kwargs.pop(name, None)) is not None]
        cache = WindowCache.adopt(given[0], self.setting.layers) if given else None
        if self.base.training and torch.is_grad_enabled() and _recomputes_layers(self.base):
            if cache and cache.get_seq_length():
                raise UnsupportedError("a cache cannot be continued under gradient checkpointing")
            return None
        return WindowCache(self.setting.layers) if cache is None and self._option("use_cache") else cache

    def _read_layout(self, batch: int, columns: int) -> None:
        """Bring the mask and the position ids to the host as `real` and `positions`, each [batch, columns]."""
        mask, positions = self.kwargs.pop("attention_mask", None), self.inputs.get("position_ids")
        seen = self.ledger.columns
        if positions is not None:
            if positions.shape not in ((batch, columns), (1, columns), (columns,)):
                raise InputError(f"position_ids has shape {tuple(positions.shape)}; expected {(batch, columns)}")
            self.inputs["position_ids"] = positions = positions.expand(batch, columns)
            if self.cache and self.cache.expects_prompt and columns > seen > 0 and not positions[:, 0].any():
                self.inputs = {name: value[:, seen:] for name, value in self.inputs.items()}
                positions, columns = positions[:, seen:], columns - seen
        self.real = np.ones((batch, columns), dtype=bool)
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.ndim != 2:
                raise UnsupportedError(
                    "a patched model takes a 2-D padding mask, not a custom 4-D attention_mask; "
                    "to pack documents, restart position_ids at 0"
                )
            if mask.shape not in ((batch, seen + columns), (batch, columns)):
                raise InputError(f"attention_mask has shape {tuple(mask.shape)}; expected {(batch, seen + columns)}")
            real = mask.bool().cpu().numpy()
            self.real = real[:, -columns:]
            # An assistant's mask is guessed anew for each draft, and hides any pad token that was generated.
            if real.shape[1] > columns and not self.is_assistant:
                self.ledger = self.ledger.follow_mask(real[:, :seen])
        if positions is None:
            self.positions = self.ledger.next_positions(self.real)
            self.inputs["position_ids"] = torch.from_numpy(self.positions).to(self.device)
        else:
            self.positions = positions.cpu().numpy()
        table = self.base.config.max_position_embeddings
        if self.attachment.family.rotary is None and self.positions.max() >= table:
            raise InputError(
                f"position {self.positions.max()} is past the end of this model's table of {table} learned positions; "
                "a window does not extend it"
            )

    def _arguments(self, plan: Plan, inputs: dict[str, Tensor]) -> dict[str, Any]:
        # The mask is not read; without one, GPT-2 warns about padding.
        stock = {"attention_mask": inputs["position_ids"], "use_cache": False, "return_dict": True}
        return {**self.kwargs, **inputs, **stock, "swa_plan": plan}

    def run_to_last_chunk(self) -> dict[str, Any]:
        """Run whatever precedes the last chunk, and return the stock arguments for that one."""
        if self.cache:
            self.cache.make_room(self.real.shape[1], self.keep)
        cut = self._prefill()
        real, positions = self.real[:, cut:], self.positions[:, cut:]
        spans, self.ledger = self.ledger.advance(real, positions, self.attachment.pattern.sinks)
        self.plan: Plan
        if self.cache and real.shape[1] == 1 and real.all() and not (torch.is_grad_enabled() or self.base.training):
            self.plan = StepPlan(self.setting, self.cache, self.ledger, positions)
        else:
            self.plan = SpanPlan(self.setting, self.cache, self.ledger, spans)
        return self._arguments(self.plan, {name: value[:, cut:] for name, value in self.inputs.items()})

    def _prefill(self) -> int:
        """If only the end of a long input is wanted, put the rest into the cache. Returns the columns so spent."""
        batch, columns = self.real.shape
        budget = self.chunk or prefill.chunk_tokens(self.device.type)
        last = max(self.keep, self.chunk or budget // batch)
        if not self.keep or columns <= max(last, budget // 4) or not self._may_split():
            return 0
        cut = columns - last
        cache = self.cache = self.cache or WindowCache(self.setting.layers)
        sinks = self.attachment.pattern.sinks
        spans, self.ledger = self.ledger.advance(self.real[:, :cut], self.positions[:, :cut], sinks)
        after = self.real[:, cut : columns - self.keep].sum(1)
        needs = prefill.reach(self.setting.layers, slack=cache.room + 1)
        for span in (span for span in spans if span.is_last):
            size = self.chunk or max(budget // span.height, prefill.MIN_COLUMNS)
            for piece, depth in prefill.pieces(span, int(after[span.rows].min()), needs, sinks, size):
                offset = piece.start - span.start
                at = np.arange(batch)[span.rows, None], span.columns[:, offset : offset + piece.length]
                plan = SpanPlan(self.setting, cache, self.ledger, [piece], span.rows.start, depth)
                with contextlib.suppress(DeepEnough):
                    self.forward(**self._arguments(plan, {name: value[at] for name, value in self.inputs.items()}))
        return cut

    def _may_split(self) -> bool:
        if torch.is_grad_enabled() or self._option("output_hidden_states") or self._option("output_router_logits"):
            return False
        # With sharded weights, every process must run the same layers in the same order.
        return not (is_fsdp_managed_module(self.base) or is_deepspeed_zero3_enabled())

    def finish(self, output: Any) -> Any:
        if self.plan.layers_run != len(self.setting.layers):
            raise UnsupportedError(
                f"only {self.plan.layers_run} of {len(self.setting.layers)} layers went through hf_swa's attention; "
                "something replaced or removed the others"
            )
        if self.cache and self.returns_cache:
            self.cache.commit(self.ledger)
            self.cache.expects_prompt = False
            output = dataclasses.replace(output, **{CACHE: self.cache})
        return output.to_tuple() if self.as_tuple else output
