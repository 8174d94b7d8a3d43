"""Having any causal language model read a text in steps."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..cache import WindowCache
from ..models.families import FAMILIES
from ..runtime.attachment import CACHE

STEP = 4096  # a stock model builds a mask of this many rows to continue from its cache


class Reader:
    """Continues from the model's cache where that is known to be exact, and otherwise reads from the start."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.unread: list[int] = []
        self.trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        cache = self._forward([0, 0], 1, use_cache=True).get(CACHE)
        self.cache: Any = WindowCache(cache.groups) if isinstance(cache, WindowCache) else None
        kinds = {type(layer) for layer in getattr(cache, "layers", ())}
        known = model.config.model_type in FAMILIES or kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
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
            self.unread = self.unread + ids
            return self._forward(self.unread, keep, use_cache=False).logits[0, -keep:] if keep else torch.empty(0)
        has_mask = isinstance(self.cache, DynamicCache) or (self.cache is None and self.always_masks)
        while has_mask and len(ids) - keep > STEP:
            self.read(ids[:STEP], 0)
            ids = ids[STEP:]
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
