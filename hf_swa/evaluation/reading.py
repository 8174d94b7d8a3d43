"""Having any causal language model read a text in steps."""

import copy
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..cache import WindowCache
from ..models.inspection import find_spec
from ..planning.pieces import STEP
from ..runtime.attachment import CACHE
from ..runtime.spans import fused_heads

LINEAR_SDPA = "sdpa_linear_memory"


def _linear_sdpa(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
    """The stock function hands on grouped queries even where no fused kernel takes them, as in float32 on a GPU."""
    k, v = fused_heads(q, k, v, mask is not None)
    heads = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](heads, q, k, v, mask, **kwargs)


AttentionInterface.register(LINEAR_SDPA, _linear_sdpa)
AttentionMaskInterface.register(LINEAR_SDPA, AttentionMaskInterface()["sdpa"])


class Reader:
    """Continues from the model's cache where that is known to be exact, and otherwise reads from the start."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.text: list[int] = []  # what it has read, where that may have to be read again
        spec = find_spec(model)
        self.switch = spec.rope_switch if spec else None
        if spec and model.device.type == "cuda" and model.config._attn_implementation == "sdpa":
            model.set_attn_implementation(LINEAR_SDPA)
        self.trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        cache = self._forward([0, 0], 1, use_cache=True).get(CACHE)
        self.cache: Any = WindowCache(cache.groups) if isinstance(cache, WindowCache) else None
        kinds = {type(layer) for layer in getattr(cache, "layers", ())}
        known = spec is not None or kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self.continues = isinstance(cache, WindowCache) or (type(cache) is DynamicCache and known)
        # Only plain causal attention over a new text needs no mask.
        self.always_masks = DynamicSlidingWindowLayer in kinds or model.config._attn_implementation == "eager"

    @torch.no_grad()
    def _forward(self, ids: list[int], keep: int, **options: Any) -> Any:
        options |= {"logits_to_keep": keep} if self.trims else {}
        return self.model(torch.tensor([ids], device=self.model.device), **options)

    def read(self, ids: list[int], keep: int) -> Tensor:
        """The logits after each of the last `keep` tokens."""
        if not self.continues:
            self.text = self.text + ids
            return self._forward(self.text, keep, use_cache=False).logits[0, -keep:] if keep else torch.empty(0)
        step = STEP
        if self.switch is not None and len(self.text) <= self.switch:
            self.text = self.text + ids
            if len(self.text) > self.switch:  # longrope's frequencies change, for the earlier tokens too
                self.cache, ids, step = None, self.text, max(STEP, self.switch + 1)
        has_mask = isinstance(self.cache, DynamicCache) or (self.cache is None and self.always_masks)
        while has_mask and len(ids) - keep > step:
            self.read(ids[:step], 0)
            ids = ids[step:]
        output = self._forward(ids, max(keep, 1), use_cache=True, **({CACHE: self.cache} if self.cache else {}))
        self.cache = output[CACHE]
        return output.logits[0, output.logits.shape[1] - keep :]

    def stock_entries(self) -> list[Tensor]:
        """The keys and values in a stock cache."""
        layers = self.cache.layers if isinstance(self.cache, DynamicCache) else []
        return [x for layer in layers if getattr(layer, "keys", None) is not None for x in (layer.keys, layer.values)]

    def fork(self) -> "Reader":
        """A reader that goes on from here. A stock cache never writes over its entries, so they are shared."""
        other = copy.copy(self)
        other.cache = copy.deepcopy(self.cache, {id(x): x for x in self.stock_entries()})
        return other
