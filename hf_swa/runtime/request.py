"""The arguments of one call of a patched base model, checked against each other and against the cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import WindowCache
from ..cache.checks import require
from ..cache.state import BatchState, Placement
from ..cache.window import Extent
from ..errors import InputError, UnsupportedError
from ..spec.pattern import MAX_PINS
from . import endless
from .attachment import CACHE_NAMES, CHECKPOINTING_NAMES, Attachment
from .generation import Generation
from .tokens import PromptPins, Tokens, read_mask, take_tokens


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked in a trace, torch 2.11 would say yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def _recomputes_layers(base: Any) -> bool:
    return any(getattr(module, name, None) is True for module in base.modules() for name in CHECKPOINTING_NAMES)


class Request:
    """`state` and `extent` are what the batch has seen before `tokens`, and `kwargs` are left for the stock code.

    The host `may_read` the tokens' masks and positions, except under a compiler and in a decode step.
    """

    def __init__(self, base: Any, attachment: Attachment, kwargs: dict[str, Any], pins: Any) -> None:
        self.base, self.attachment, self.kwargs = base, attachment, kwargs
        self.config = base.config.get_text_config() if attachment.spec.decoder else base.config
        self.keep: int = kwargs.pop("swa_keep", 0)
        self.generation: Generation = kwargs.pop("swa_generation", None) or Generation(has_begun=True)
        self.as_tuple = kwargs.pop("return_dict", self.config.return_dict) is False
        self.restart: endless.Restart | None = None
        self._refuse_unsupported()
        tokens, mask = take_tokens(kwargs), kwargs.pop("attention_mask", None)
        given = next((cache for cache in [kwargs.pop(name, None) for name in CACHE_NAMES] if cache is not None), None)
        self.cache = cache = self._take_cache(given)
        is_step = cache is not None and cache.state is not None and self.generation.has_begun
        is_step = is_step and tokens.first.shape[1] == 1 and not isinstance(pins, Tensor)
        self.is_regular_step = is_step and self.generation.is_regular
        self.may_read = not torch.compiler.is_compiling() and (not is_step or self._may_turn())
        self.state, self.extent = self._recall(tokens.first)
        if self.is_regular_step and self.generation.follows_counts:
            tokens = Tokens({name: value for name, value in tokens.inputs.items() if name != "position_ids"})
        elif not self.is_regular_step:
            tokens = self._with_pins(self._with_mask(self._without_resent(tokens), mask), pins)
        self.tokens = self._fit_table(tokens, given is not None) if attachment.table else tokens
        self.is_past_switch = False
        self.highest = (
            self._highest() if attachment.spec.rope_switch is None else self._switch(attachment.spec.rope_switch)
        )

    def option(self, name: str) -> Any:
        value = self.kwargs.get(name)
        return getattr(self.config, name, None) if value is None else value

    def _refuse_unsupported(self) -> None:
        if self.option("output_attentions"):
            raise UnsupportedError("a patched model has no output_attentions: it never forms the attention matrix")
        if self.option("is_causal") is (is_encoder := self.attachment.spec.is_encoder):
            raise UnsupportedError(f"a patched model keeps its own direction, so it has no is_causal={is_encoder}")

    def _take_cache(self, given: Any) -> WindowCache | None:
        if self.attachment.spec.is_encoder:
            return None
        if _is_exporting() or "_is_replica" in self.base.__dict__:
            if given is not None or self.kwargs.get("use_cache"):
                raise UnsupportedError("a patched model has no cache under torch.export or DataParallel")
            return None
        cache = None if given is None else WindowCache.adopt(given, self.attachment.stored, self.config)
        if self.base.training and torch.is_grad_enabled() and _recomputes_layers(self.base):
            if cache is not None and cache.get_seq_length():
                raise UnsupportedError("a cache cannot be continued under gradient checkpointing")
            return None
        return WindowCache(self.attachment.stored) if cache is None and self.option("use_cache") else cache

    def _may_turn(self) -> bool:
        """Whether a step could take the model past its table of positions, or to longrope's other frequencies."""
        assert self.cache is not None
        if self.attachment.spec.rope_switch is not None:
            return True
        return 0 < self.attachment.table <= max(self.cache.extent.position + 1, self.cache.extent.tokens)

    def _highest(self) -> int | None:
        """A bound on the positions, if the host has one."""
        if torch.compiler.is_compiling() or self.attachment.table:
            return None
        if self.tokens.positions is None:
            return self.extent.tokens + self.tokens.first.shape[1]
        return int(self.tokens.positions.max()) if self.may_read else None

    def _switch(self, switch: int) -> Tensor | int:
        """The highest position, which chooses longrope's frequencies. A cache cannot follow a change of them."""
        highest, cache = self._number(self.state, self.extent, self.tokens)[0].positions.max(), self.cache
        if cache is not None and cache.state is not None:
            message = (
                f"this model's longrope frequencies change past position {switch}, and the cache holds keys with the "
                "others; run the text again without it, as generate does when it has the input_ids"
            )
            is_fine = (self.state.columns == 0) | ((highest >= switch) == cache.is_past_switch)
            require(is_fine, self.may_read, UnsupportedError, message)
        if not self.may_read:
            if cache is not None and cache.state is None:
                raise UnsupportedError("a model with longrope must read its prompt before it is compiled with a cache")
            return highest
        self.is_past_switch = int(highest) >= switch
        return int(highest)

    def _recall(self, like: Tensor) -> tuple[BatchState, Extent]:
        cache, attachment, batch = self.cache, self.attachment, like.shape[0]
        if cache is not None and cache.batch_size not in (-1, batch) and self.may_read and not cache.get_seq_length():
            cache.clear()
        if cache is None or cache.state is None:
            remembers = cache is not None and attachment.is_endless
            state = BatchState.empty(batch, attachment.pattern.sinks, attachment.table * remembers, like.device)
            return state.widened(cache.static_length or 0) if cache is not None else state, Extent()
        if cache.batch_size != batch:
            raise InputError(
                f"the cache holds {cache.batch_size} rows and the input has {batch}; use "
                "cache.batch_repeat_interleave() or cache.batch_select_indices() to match them"
            )
        state = cache.state.widened(pins=cache.capacity.pins)
        if state.counts.device != like.device:
            state = BatchState(*(x.to(like.device) for x in state))
        if self._knows_columns():
            return state, cache.read_extent()
        return state, Extent(0, cache.capacity.tokens)

    def _knows_columns(self) -> bool:
        return self.may_read or self.cache is None or self.cache.static_length is None or self.cache.state is None

    def _without_resent(self, tokens: Tokens) -> Tokens:
        is_first = self.generation.has_drafts and not self.generation.has_begun and tokens.positions is not None
        if (
            is_first
            and tokens.first.shape[1] > self.extent.columns > 0
            and not tokens.inputs["position_ids"][:, 0].any()
        ):
            return tokens.columns(self.extent.columns)
        return tokens

    def _split(self, name: str, mask: Any, like: Tensor) -> tuple[Tensor | None, Tensor]:
        """Into the columns already seen, if it has them, and the new ones."""
        batch, columns = like.shape[:2]
        knows = self._knows_columns()
        mask = read_mask(name, mask, batch, self.extent.columns if knows else None, columns).to(like.device)
        if mask.shape[1] == columns:
            return None, mask
        if not knows:
            is_whole = self.state.columns == mask.shape[1] - columns
            require(is_whole, False, InputError, f"{name} must cover the new tokens, or the cached ones and those")
        return mask[:, :-columns], mask[:, -columns:]

    def _with_mask(self, tokens: Tokens, mask: Any) -> Tokens:
        if mask is None:
            return tokens
        earlier, real = self._split("attention_mask", mask, tokens.first)
        # An assistant's mask is guessed anew for each draft, and hides any pad token that was generated.
        if earlier is not None and self.cache is not None and not self.generation.is_assistant:
            self.cache.hide(
                self.state.hidden_by(earlier.to(self.state.counts.device), self.may_read),
                earlier.shape[1],
                self.may_read,
            )
            self.state, self.extent = self._recall(tokens.first)
        return tokens if self.may_read and real.all() else tokens._replace(real=real)

    def _with_pins(self, tokens: Tokens, mask: Any) -> Tokens:
        (batch, columns), seen = tokens.first.shape[:2], self.extent.columns
        if isinstance(mask, PromptPins):
            if mask.is_checked and mask.mask.shape[1] <= seen:
                return tokens
            mask = mask.up_to(batch, seen + columns, self.generation.has_drafts)
        if mask is None:
            return tokens
        is_choices = isinstance(mask, Tensor) and mask.ndim == 3  # whose head flattens only the other inputs
        earlier, pinned = self._split("global_attention_mask", mask.flatten(0, 1) if is_choices else mask, tokens.first)
        if earlier is not None:
            self.state.check_pins(earlier, self.may_read)
        return tokens if self.may_read and not pinned.any() else tokens._replace(pinned=pinned)

    def _fit_table(self, tokens: Tokens, continues: bool) -> Tokens:
        """Keep the positions within a learned table, reading the latest tokens again where they run out."""
        attachment, state, positions, real = self.attachment, self.state, tokens.positions, tokens.real
        if positions is not None and (offset := attachment.spec.first_position):
            lowest = positions if real is None else positions.masked_fill(~real, offset)
            tokens = tokens._replace(positions=positions - lowest.amin(1, keepdim=True).clamp(max=offset))  # or from 0
        elif positions is not None and state.text.shape[1]:
            begins = positions == 0 if real is None else (positions == 0) & real
            positions = (positions - state.dropped * (begins.cumsum(1) == 0)).clamp(min=0)
            positions = positions if real is None else positions * real
            tokens = tokens._replace(inputs={**tokens.inputs, "position_ids": positions}, positions=positions)
        if not self.may_read:
            return tokens
        placement, after, extent = self._number(state, self.extent, tokens)
        if extent.position < attachment.table:
            return tokens
        cache = self.cache
        obstacles = {
            "a window does not extend it": attachment.spec.is_encoder,
            "going on needs every head windowed, and window + sinks below that": not attachment.is_endless,
            "only generate, or a call that continues a cache, can go on": cache is None or not continues,
            "a static cache cannot go on past it": cache is not None and cache.static_length is not None,
            "going on needs input_ids, without token_type_ids": tokens.ids is None,
            "pinned tokens cannot go on past it": tokens.pinned is not None or bool((state.pins < state.counts).any()),
            "assisted decoding cannot go on past it": cache is not None and cache.recording_from is not None,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise endless.refuse(extent.position, attachment.table, reason)
        self.restart = endless.Restart(state, after, extent, placement, tokens, attachment.pattern)
        return self.restart.tokens

    def _number(self, state: BatchState, extent: Extent, tokens: Tokens) -> tuple[Placement, BatchState, Extent]:
        columns, cache = tokens.first.shape[1], self.cache
        length = None if cache is None else cache.static_length
        if length is not None:
            message = "this static cache is full; make one with a larger max_cache_len"
            require(state.columns <= length - columns, self.may_read, InputError, message)
        elif tokens.real is not None:
            state = state.widened(extent.columns + columns)
        placement, state = state.advance(columns, tokens.real, tokens.positions, tokens.ids)
        if self.may_read:
            fewest, most, position = torch.stack([*state.counts.aminmax(), placement.positions.max()]).tolist()
        else:
            most, position = length or extent.tokens + columns, extent.position + columns
            is_counted = tokens.real is None and tokens.positions is None and not torch.compiler.is_compiling()
            fewest = extent.fewest + columns if is_counted and length is None else 0
        return placement, state, Extent(extent.columns + columns, most, position, fewest)

    def advance(self, before: BatchState, extent: Extent, tokens: Tokens) -> tuple[Placement, BatchState, Extent]:
        """Number the next tokens, and refuse what cannot follow."""
        placement, state, extent = self._number(before, extent, tokens)
        if tokens.pinned is not None:
            pinned, total = state.pins_by_document(before, placement, tokens.pinned)
            message = f"global_attention_mask marks too many tokens of one text; the most is {MAX_PINS}"
            require(total <= MAX_PINS, self.may_read, InputError, message)
            most = int(total[:, -1].max()) if self.may_read else min(before.pins.shape[1] + pinned.shape[1], MAX_PINS)
            placement, state = state.widened(pins=most).pin(placement, pinned, total)
        if self.attachment.spec.is_recurrent and not self.is_regular_step:
            self._check_recurrent(state, placement)
        if (table := self.attachment.table) and not self.may_read:
            message = f"a compiled call, a static cache or a jump cannot go past this model's {table} learned positions"
            require(placement.positions < table, False, UnsupportedError, message)
        return placement, state, extent

    def _check_recurrent(self, state: BatchState, placement: Placement) -> None:
        """Linear-attention layers carry one state through a row, which can neither start again nor skip a column."""
        padding = F.pad(state.padding, (0, 1))  # the last stands for all later columns
        real = ~padding & (torch.arange(padding.shape[1], device=padding.device) < state.columns)
        runs = (real & ~F.pad(real, (1, 0))[:, :-1]).sum(1, keepdim=True)
        is_fine = (runs <= 1) & (state.first_column == 0)
        message = "this model's linear-attention layers cannot separate packed documents, or skip padding within a text"
        require(
            is_fine & (state.counts > 0) if placement.indices.shape[1] == 1 else is_fine,
            self.may_read,
            UnsupportedError,
            message,
        )

    def note_done(self, state: BatchState) -> None:
        generation, positions = self.generation, self.tokens.positions
        if not generation.has_begun:
            generation.has_begun = True
            if self.may_read and generation.is_regular:
                generation.follows_counts = positions is None or torch.equal(positions[:, -1:] + 1, state.counts)
