"""Decoding one token for each row: write it into the cache, and attend over the slots where they lie.

Everything is computed on the device from the rows' counts, and as far as possible once for all layers: an eager step is
bound by the host, so what counts is the number of calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import WindowCache
from ..cache.slots import NOWHERE, Slots
from ..cache.state import BatchState, Placement
from ..cache.store import Store
from ..kernels import operators
from ..kernels.backends import backend, choose, packs_decode
from ..kernels.spec import AttentionSpec
from ..models.rotary import Rotary, Rotation
from .attachment import ModelAttention
from .plan import Plan, check_heads


class _Ring(NamedTuple):
    """What a step does to the heads of one rule. Each tensor is [batch, ...]."""

    slot: Tensor  # of the new token
    length: Tensor  # how many slots it sees
    spare: Tensor | None = None  # where the token goes that it replaces
    anchors: Tensor | None = None  # the slots of the sinks and the pins that are beyond the window
    distances: Tensor | None = None  # from which it sees those


class StepPlan(Plan):
    def __init__(
        self, model: ModelAttention, placement: Placement, after: BatchState, cache: WindowCache, longest: int
    ) -> None:
        """No row has more than `longest` tokens after this step."""
        super().__init__(model)
        self.placement, self.after, self.cache = placement, after, cache
        slots = cache.stores.slots()
        self.rings = [self._ring(each, rule.pins) for rule, each in zip(cache.stores.rules, slots, strict=True)]
        self.seen = [x.main + x.pins if x.room and x.pins else min(longest, x.main) for x in slots]  # at most
        self.distances = next((ring.distances for ring in self.rings if ring.distances is not None), None)
        self.layers: dict[int, tuple[Any, ...]] = {}
        self.unfinished: list[tuple[Store, tuple[Tensor, Tensor]]] = []
        self._memo: dict[Any, Any] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        self.layers_run += 1
        if layer not in self.layers:
            self._begin(layer, k)
        store, rows, decode, where, sizes, softcap = self.layers[layer]
        return decode(q, store.write_token(rows, k, v), where, sizes, scale, softcap)

    def finish(self) -> None:
        for store, undo in self.unfinished:
            store.end_step(*undo)

    def _begin(self, layer: int, k: Tensor) -> None:
        """For all the layers of this one's store."""
        spec, device = self.model.specs[layer], k.device
        check_heads(spec, k)
        store = self.cache.store(layer, k.shape[0], k)
        rings = [self.rings[rule] for rule in store.rules_used]
        is_wrapped = any(ring.spare is not None for ring in rings)
        rotates = spec.frequencies is not None and any(ring.anchors is not None for ring in rings)
        table = self._once((is_wrapped, rotates, device), lambda: self._table(is_wrapped, rotates).to(device))
        rotation = self._once((spec.frequencies, device), lambda: self._rotation(spec, device)) if rotates else None
        rows, undo = store.begin_step(table, rotation)
        if undo is not None:
            self.unfinished.append((store, undo))
        kernels = choose(self.model.backend, device, k.dtype, k.shape[3], 0.0, bool(spec.softcap))
        decode: Callable[..., Tensor] = lambda *arguments: operators.decode(*arguments, kernels)  # noqa: E731
        if not torch.compiler.is_compiling():
            decode = backend(kernels).decode
        places = self._packed(store) if packs_decode(kernels) else self._in_blocks(store)
        for each, own, (where, sizes) in zip(store.layers, rows, places, strict=True):
            self.layers[each] = store, own, decode, where, sizes, spec.softcap

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def _ring(self, slots: Slots, has_anchors: bool) -> _Ring:
        index, length = self.placement.index, self.after.counts.clamp(1, slots.main)
        if not slots.room:
            return _Ring(index, length)
        gone = index - slots.window
        is_early = gone < slots.sinks
        ring = _Ring(slots.ring(index), length, slots.spare(gone).masked_fill_(is_early, NOWHERE))
        if not (has_anchors and slots.sinks + slots.pins):
            return ring
        order = torch.arange(slots.sinks, device=index.device).expand(index.shape[0], -1)
        anchors, distances = order.masked_fill(is_early, NOWHERE), slots.main - 1 - order
        if slots.pins:
            order, has_left = torch.arange(slots.pins, device=index.device), self.after.pins <= gone
            left = has_left.sum(1, keepdim=True)
            anchors = torch.cat([anchors, torch.where(has_left, order + slots.main, NOWHERE)], 1)
            distances, length = torch.cat([distances, left - order + (slots.window - 1)], 1), length + left
        return _Ring(ring.slot, length, ring.spare, anchors, distances)

    def _table(self, is_wrapped: bool, rotates: bool) -> Tensor:
        """For `Store.begin_step`."""
        columns, count = [], self.distances.shape[1] if self.distances is not None and rotates else 0
        for slot, _, spare, anchors, _ in self.rings:
            columns += [slot, slot]
            if is_wrapped:
                spare = torch.full_like(slot, NOWHERE) if spare is None else spare
                moved = (
                    [slot.new_full((slot.shape[0], count), NOWHERE) if anchors is None else anchors] if count else []
                )
                columns += [*moved, spare, spare, *moved]
        table = torch.cat(columns, 1).view(-1, (2 + count) * (1 + is_wrapped)).T
        table = table + table
        table[1 :: 2 + count] += 1
        return table

    def _rotation(self, spec: AttentionSpec, device: torch.device) -> Rotation:
        """Moves each anchor forward to its distance from the row's query: [anchors, 1, batch, 1, 1, width]."""
        assert self.distances is not None
        state, count = self.after, self.distances.shape[1]
        at = torch.cat([self.placement.positions, state.sink_positions, state.pin_positions, self.distances], 1)
        angles = Rotary(self.model.frequencies[spec.frequencies], spec.exact_from).angles(at.to(device).T)
        query, sinks, _, pins, apart = angles.split_with_sizes([1, state.sinks, 1, count - state.sinks, count])
        angles = query - (torch.cat([sinks, pins]) if count > state.sinks else sinks) - apart
        return Rotation.by(angles.reshape(count, 1, -1, 1, 1, angles.shape[2]))

    def _packed(self, store: Store) -> list[tuple[list[Tensor], list[int]]]:
        """Of each layer, as `Backend.decode` takes them."""
        device, count = store.starts.device, store.batch * store.heads + 1
        lengths = self._once(device, lambda: torch.cat([ring.length for ring in self.rings], 1).to(device, torch.int32))
        numbers = self._once((device, count), lambda: torch.arange(count, device=device, dtype=torch.int32))
        starts, lengths = F.pad(store.starts.flatten(1) // 2, (0, 1)).int(), lengths.take(store.owners).flatten(1)
        layers = zip(starts.unbind(), lengths.unbind(), store.blocks.values(), strict=True)
        return [([a, b, numbers], [max([self.seen[block.rule] for block in blocks])]) for a, b, blocks in layers]

    def _in_blocks(self, store: Store) -> list[tuple[list[Tensor], list[int]]]:
        like = store.entries
        biases = {rule: self._bias(rule, like) for rule in store.rules_used}
        return [
            ([biases[block.rule] for block in blocks] + store.orders[layer], [n for block in blocks for n in block[1:]])
            for layer, blocks in store.blocks.items()
        ]

    def _bias(self, rule: int, like: Tensor) -> Tensor:
        def make() -> Tensor:
            hidden = torch.arange(self.seen[rule], device=like.device) >= self.rings[rule].length.to(like.device)
            return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).view(hidden.shape[0], 1, 1, -1)

        return self._once((rule, like.device, like.dtype), make)
