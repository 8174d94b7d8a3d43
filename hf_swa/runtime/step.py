"""Decoding one token for each row: write it into the cache, and attend over the slots where they lie."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import WindowCache
from ..cache.store import Store
from ..cache.stores import sections
from ..kernels import operators
from ..kernels.backends import backend, choose, packs_decode
from ..kernels.memo import Memo
from ..kernels.rounding import pack
from ..kernels.spec import AttentionSpec
from .attachment import ModelAttention
from .heads import apart, together
from .plan import Plan, check_heads
from .schedule import Schedule


class StepPlan(Plan):
    """It reads nothing back from the device, and does as much as it can once for all the layers of a store."""

    def __init__(self, model: ModelAttention, schedule: Schedule, cache: WindowCache, tokens: tuple[int, int]) -> None:
        """After this step, each row's number of `tokens` is within those bounds."""
        super().__init__(model)
        self.schedule, self.cache, self.memo = schedule, cache, Memo()
        self.fewest, longest = tokens
        self.seen = [x.main + x.pins if x.room and x.pins else min(longest, x.main) for x in schedule.slots]  # at most
        self.layers: dict[int, tuple[Any, ...]] = {}
        self.unfinished: list[tuple[Store, tuple[Tensor, Tensor]]] = []

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, logits: Tensor | None
    ) -> Tensor:
        self.layers_run += 1
        spec, source = self.model.specs[layer], self.model.sources[layer] if self.model.sources else None
        layer, both = (layer, torch.cat([k, v])) if source is None else (source, None)
        if layer not in self.layers:
            check_heads(spec, k)
        if (kv_dtype := spec.groups[-1].rule.kv_dtype) is None:
            return self._attend(spec, layer, q, both, scale, logits)
        groups, nothing = spec.groups, [None] * len(spec.groups)
        new: Any = nothing
        if both is not None:
            *exact, last = apart(groups, both)
            new = [*exact, pack(last, kv_dtype)]
        each = nothing if logits is None else [x[0] for x in apart(groups, logits[None])]
        parts = zip(sections(self.cache.groups, layer), apart(groups, q), new, each, strict=True)
        return together(groups, [self._attend(spec, n, q, both, scale, logits) for n, q, both, logits in parts], 2)

    def _attend(
        self, spec: AttentionSpec, section: int, q: Tensor, both: Tensor | None, scale: float, logits: Tensor | None
    ) -> Tensor:
        """`both` is the new keys and then the values, unless an earlier layer has written them."""
        if both is not None and section not in self.layers:
            self._begin(spec, section, both, logits is not None)
        store, rows, decode, where, sizes, softcap = self.layers[section]
        entries = store.entries if both is None else store.write_token(rows, both)
        return decode(q, entries, where, sizes, scale, softcap, logits)

    def finish(self, result: Tensor) -> None:
        for store, undo in self.unfinished:
            store.end_step(*undo, result)

    def _begin(self, spec: AttentionSpec, section: int, both: Tensor, has_logits: bool) -> None:
        device, schedule = both.device, self.schedule
        store = self.cache.store(section, both.shape[0] // 2, both)
        rings, rotary = [schedule.rings[rule] for rule in store.rules_used], self.model.rotary(spec)
        rotation = None
        if rotary is not None and any(ring.anchors is not None for ring in rings):
            rotation = schedule.rotation(spec[2:], rotary, device)
        is_wrapped = any(ring.spare is not None for ring in rings)
        rows, undo = store.begin_step(schedule.table(is_wrapped, rotation is not None, device), rotation)
        if undo is not None:
            self.unfinished.append((store, undo))
        kernels = self.cache.stores.rules[store.rules_used[0]].kv_dtype or choose(
            self.model.backend, device, both.dtype, both.shape[3], 0.0, bool(spec.softcap) or has_logits
        )
        decode: Callable[..., Tensor] = lambda *arguments: operators.decode(*arguments, kernels)  # noqa: E731
        if not torch.compiler.is_compiling():  # the same, without the dispatcher's time
            decode = backend(kernels).decode
        places = self._packed(store) if packs_decode(kernels) else self._in_blocks(store)
        for each, own, (where, sizes) in zip(store.layers, rows, places, strict=True):
            self.layers[each] = store, own, decode, where, sizes, spec.softcap

    def _packed(self, store: Store) -> list[tuple[list[Tensor], list[int]]]:
        """Of each layer, as `Backend.decode` takes them."""
        device, count = store.starts.device, store.batch * store.heads + 1
        numbers = self.memo.once((device, count), lambda: torch.arange(count, device=device, dtype=torch.int32))
        starts = F.pad(store.starts.flatten(1) // 2, (0, 1)).int()
        lengths = self.schedule.lengths(device).take(store.owners).flatten(1)
        layers = zip(starts.unbind(), lengths.unbind(), store.blocks.values(), strict=True)
        return [([a, b, numbers], [max([self.seen[block.rule] for block in blocks])]) for a, b, blocks in layers]

    def _in_blocks(self, store: Store) -> list[tuple[list[Tensor], list[int]]]:
        like = store.entries
        biases = [self._bias(rule, like) if rule in store.rules_used else like for rule in range(len(self.seen))]
        return [
            ([biases[blocks[0].rule]] if len(blocks) == 1 else [biases[block.rule] for block in blocks] + order, sizes)
            for blocks, order, sizes in zip(store.blocks.values(), store.orders.values(), store.sizes, strict=True)
        ]

    def _bias(self, rule: int, like: Tensor) -> Tensor:
        dtype = like.dtype if like.is_floating_point() else torch.float32

        def make() -> Tensor:
            if self.fewest >= self.seen[rule] and not self.schedule.slots[rule].pins:
                return like.new_empty(0, 1, 1, self.seen[rule])
            lengths = self.schedule.lengths(like.device)[:, rule, None, None, None]
            return (torch.arange(self.seen[rule], device=like.device) < lengths).to(dtype).log_()

        return self.memo.once((rule, like.device, like.dtype), make)
