"""Which layers share a store, and replacing the stores as the cache grows."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..spec.pattern import HeadGroup, Layers
from .slots import NOWHERE, Capacity, Slots
from .store import Store

SHARED_BYTES = 2**29  # a store is copied as it grows, so one that layers share stays below this


def sections(groups: Layers, layer: int) -> list[int]:
    """The numbers that a layer's entries are stored under: one for all its heads, or one for each group.

    Rounded heads have entries of another type and width, so they count as a further layer, after the model's last.
    """
    own = groups[layer]
    return [*[layer] * (len(own) - 1), layer + len(groups)] if own and own[-1].rule.kv_dtype else [layer]


def _by_section(groups: Layers) -> Layers:
    result = [*groups, *[()] * len(groups)]
    for layer, own in enumerate(groups):
        if (numbers := sections(groups, layer)) != [layer]:
            for number, (rule, heads) in zip(numbers, own, strict=True):
                result[number] = (HeadGroup(rule, tuple(range(len(heads)))),)
    return tuple(result)


class Stores:
    """Each layer gets its own when it first writes, since only then are its device, dtype and heads known.

    Here and in a `Store`, a layer is one of the model's `sections`.
    """

    def __init__(self, groups: Layers, capacity: Capacity, is_static: bool) -> None:
        self.groups, self.capacity, self.is_static = _by_section(groups), capacity, is_static
        self.rules = tuple(dict.fromkeys(group.rule for layer in groups for group in layer))
        self.of_layer: list[Store | None] = [None] * len(self.groups)
        self.kinds: Sequence[Hashable] | None = None  # layers of one kind may share a store

    def each(self) -> list[Store]:
        return [store for layer, store in enumerate(self.of_layer) if store is not None and store.layers[0] == layer]

    def slots(self) -> list[Slots]:
        return [Slots.of(rule, self.capacity) for rule in self.rules]

    def writable(self, layer: int, batch: int, like: Tensor) -> Store:
        """Ready for keys such as `like`."""
        if (store := self.of_layer[layer]) is None:
            return self._install(self._make([layer], (batch, like.shape[1]), like))
        if not torch.compiler.is_compiling():
            store.make_writable(like)
        return store

    def _make(self, layers: list[int], shape: tuple[int, int], like: Tensor) -> Store:
        return Store({layer: self.groups[layer] for layer in layers}, self.rules, self.capacity, shape, like)

    def _install(self, store: Store) -> Store:
        for layer in store.layers:
            self.of_layer[layer] = store
        if self.is_static and not torch.compiler.is_compiling():
            for tensor in store.tensors():
                torch._dynamo.mark_static_address(tensor)
        return store

    def resize(self, capacity: Capacity, counts: Tensor) -> None:
        self.capacity, slots = capacity, [Slots.of(rule, capacity) for rule in self.rules]
        for layers in self._sharing(slots):
            sources = [store for layer in layers if (store := self.of_layer[layer]) is not None]
            first = sources[0]
            if first.layers == layers and all(first.slots[rule] == slots[rule] for rule in first.rules_used):
                continue
            store = self._make(layers, (first.batch, first.heads), first.entries)
            for layer, source in zip(layers, sources, strict=True):
                store.copy_layer(layer, source, counts)
            self._install(store)

    def _sharing(self, slots: list[Slots]) -> list[list[int]]:
        """The layers of each store."""
        held = [(layer, store) for layer, store in enumerate(self.of_layer) if store is not None]
        if self.kinds is None:
            return [[layer] for layer, _ in held]
        result: list[list[int]] = []
        filling: dict[Hashable, tuple[list[int], int]] = {}
        for layer, store in held:
            like = store.entries
            entries = store.batch * sum(block.heads * slots[block.rule].size for block in store.blocks[layer])
            size, kind = (
                entries * 2 * like.shape[2] * like.itemsize,
                (self.kinds[layer], store.heads, like.shape[2], like.dtype, like.device),
            )
            layers, total = filling.get(kind, ([], 0))
            if not layers or total + size > SHARED_BYTES:
                layers, total = [], 0
                result.append(layers)
            layers.append(layer)
            filling[kind] = layers, total + size
        return result

    def take_rows(self, rows: Tensor) -> None:
        for layer, old in enumerate(self.of_layer):
            if old is not None and old.layers[0] == layer:
                old.make_writable(old.entries)
                store = old if len(rows) == old.batch else self._make(old.layers, (len(rows), old.heads), old.entries)
                store.copy_rows(old, rows)
                self._install(store)

    def moves(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor] | None:
        """For `Store.move`, when the rows' counts change."""
        if not any(slots.room for slots in self.slots()):
            return None
        nowhere = before.new_full((before.shape[0], self.capacity.room), NOWHERE)
        pairs = [slots.moves(before, after) if slots.room else (nowhere, nowhere) for slots in self.slots()]
        return torch.stack([source for source, _ in pairs], 1), torch.stack([target for _, target in pairs], 1)
