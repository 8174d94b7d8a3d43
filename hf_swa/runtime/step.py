"""Decoding one token for each row: write it into the cache, and attend over the slots where they lie."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import WindowCache
from ..cache.store import Store
from ..kernels import operators
from ..kernels.backends import backend, choose, packs_decode
from ..kernels.memo import Memo
from .attachment import ModelAttention
from .plan import Plan, as_written, check_heads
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
        if self.model.sources and (source := self.model.sources[layer]) is not None:
            store, _, decode, where, sizes, softcap = self.layers[source]
            return decode(q, store.entries, where, sizes, scale, softcap, logits)
        if layer not in self.layers:
            self._begin(layer, k, logits is not None)
        k, v = as_written(self.model.specs[layer], k, v)
        store, rows, decode, where, sizes, softcap = self.layers[layer]
        return decode(q, store.write_token(rows, k, v), where, sizes, scale, softcap, logits)

    def finish(self, result: Tensor) -> None:
        for store, undo in self.unfinished:
            store.end_step(*undo, result)

    def _begin(self, layer: int, k: Tensor, has_logits: bool) -> None:
        spec, device, schedule = self.model.specs[layer], k.device, self.schedule
        check_heads(spec, k)
        store = self.cache.store(layer, k.shape[0], k)
        rings, rotary = [schedule.rings[rule] for rule in store.rules_used], self.model.rotary(spec)
        rotation = None
        if rotary is not None and any(ring.anchors is not None for ring in rings):
            rotation = schedule.rotation(spec[2:], rotary, device)
        is_wrapped = any(ring.spare is not None for ring in rings)
        rows, undo = store.begin_step(schedule.table(is_wrapped, rotation is not None, device), rotation)
        if undo is not None:
            self.unfinished.append((store, undo))
        kernels = choose(self.model.backend, device, k.dtype, k.shape[3], 0.0, bool(spec.softcap) or has_logits)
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
        def make() -> Tensor:
            if self.fewest >= self.seen[rule] and not self.schedule.slots[rule].pins:
                return like.new_empty(0, 1, 1, self.seen[rule])
            lengths = self.schedule.lengths(like.device)[:, rule, None, None, None]
            return (torch.arange(self.seen[rule], device=like.device) < lengths).to(like.dtype).log_()

        return self.memo.once((rule, like.device, like.dtype), make)
