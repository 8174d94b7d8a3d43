"""The KV cache: sinks and a ring for windowed heads, growing storage for full heads."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from .errors import InputError, RollbackError, UnsupportedError
from .layout import Ledger
from .pattern import Layers, Rule

MAX_ROOM = 16


class Ring:
    """Which slot holds which token: the sinks first, then `window + room` slots used in turn."""

    def __init__(self, rule: Rule, room: int) -> None:
        self.sinks = rule.sinks
        self.size = 2**62 if rule.window is None else min(rule.window + room, 2**62)
        self.limit = self.sinks + self.size

    def slots(self, index: np.ndarray) -> np.ndarray:
        return np.where(index < self.sinks, index, self.sinks + (index - self.sinks) % self.size)

    def held(self, counts: np.ndarray, slots: int) -> np.ndarray:
        """[rows, slots]: the token in each slot of rows that have seen `counts` tokens, or -1."""
        slot, last = np.arange(slots), counts[:, None] - 1
        wrapped = counts.max() > self.limit
        index = np.where(slot < self.sinks, slot, last - (last - slot) % self.size) if wrapped else slot
        return np.where(slot <= last, index, -1)


def _usual_room(groups: Layers) -> int:
    return min(max(group.rule.window or 0 for layer in groups for group in layer) // 8 + 2, MAX_ROOM)


def _capacity(slots: int, limit: int) -> int:
    """Storage grows in steps of about 3%."""
    return min(slots + max(slots // 32, 32), limit)


def allocated_slots(groups: Layers, length: int) -> int:
    """The most that a cache allocates for one row of `length` tokens, summed over all KV heads."""
    room = _usual_room(groups)
    return sum(len(heads) * _capacity(length, Ring(rule, room).limit) for layer in groups for rule, heads in layer)


class Store:
    """The keys and values, [batch, heads, slots, width], of the heads in one layer that share a rule."""

    keys: Tensor
    values: Tensor

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.capacity = 0
        self.pinned: Store | None = None  # copies of the pinned tokens' entries, in order

    def reserve(self, rows: int, slots: int, limit: int, like: Tensor) -> None:
        """Make the storage writable and at least `slots` long."""
        if slots <= self.capacity:
            held = self.keys
            if (
                held.dtype == like.dtype
                and held.device == like.device
                and (torch.is_inference_mode_enabled() or not held.is_inference())
                and (torch.is_grad_enabled() or not (held.requires_grad or self.values.requires_grad))
            ):
                return
        capacity = max(_capacity(slots, limit), self.capacity)
        keys, values = (like.new_zeros(rows, like.shape[1], capacity, like.shape[3]) for _ in range(2))
        if self.capacity:
            keys[:, :, : self.capacity] = self.keys
            values[:, :, : self.capacity] = self.values
        self.keys, self.values, self.capacity = keys, values, capacity

    @property
    def nbytes(self) -> int:
        own = self.keys.nbytes + self.values.nbytes if self.capacity else 0
        return own + (self.pinned.nbytes if self.pinned else 0)

    def write(self, k: Tensor, v: Tensor, row: Tensor, column: Tensor, own_row: Tensor, slot: Tensor) -> None:
        self.keys[own_row, :, slot] = k[row, :, column]
        self.values[own_row, :, slot] = v[row, :, column]

    def take_rows(self, rows: Tensor) -> None:
        if self.pinned:
            self.pinned.take_rows(rows)
        if self.capacity:
            rows = rows.to(self.keys.device)
            self.keys, self.values = self.keys.index_select(0, rows), self.values.index_select(0, rows)

    def move(self, old: Ring, new: Ring, counts: np.ndarray) -> None:
        """Lay the entries out for a ring of another size."""
        if self.capacity and old.size != new.size:
            self.capacity = min(max(self.capacity, int(counts.max())), new.limit)
            source = old.slots(new.held(counts, self.capacity).clip(0)).clip(max=self.keys.shape[2] - 1)
            index = torch.from_numpy(source).to(self.keys.device)[:, None, :, None]
            self.keys, self.values = self.keys.take_along_dim(index, 2), self.values.take_along_dim(index, 2)


class RecurrentStates(DynamicCache):
    """The stock cache of a model's linear-attention layers. Keys and values pass through it."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class WindowCache(Cache):
    """The cache of a patched model. Its attention function reads and writes the stores; `update` is never used."""

    is_compileable = False
    is_croppable = True

    def __init__(self, groups: Layers) -> None:
        super().__init__(layers=[])
        self.groups = groups
        self.rules = {group.rule for layer in groups for group in layer}
        self.usual_room = _usual_room(groups)
        self.recording_from: int | None = None  # the first column that a caller may still take back
        self.reset()

    def reset(self) -> None:
        self.stores = [[Store(group.rule) for group in layer] for layer in self.groups]
        self.ledger = Ledger()
        self.recurrent: RecurrentStates | None = None
        self.room = self.usual_room  # ring slots beyond the window, for rolling back
        self.is_torn = False  # a call has written to the stores and not finished
        self.expects_prompt = False  # assisted decoding is about to send the whole text, cached part included
        if self.recording_from is not None:
            self.recording_from = 0

    @classmethod
    def adopt(cls, cache: Any, groups: Layers) -> "WindowCache":
        """Check a caller's cache. An empty DynamicCache becomes ours in place, as the caller may hold on to it."""
        if isinstance(cache, WindowCache):
            if cache.is_torn:
                raise InputError("this cache was being written by a call that failed; start again with a new cache")
            if cache.groups != groups:
                raise InputError("this cache was filled under another pattern; start again with a new cache")
            return cache
        if type(cache) is not DynamicCache or cache.offloading or cache.get_seq_length():
            kind = type(cache).__name__
            if type(cache) is DynamicCache:
                kind = f"{'an offloaded' if cache.offloading else 'an already filled'} {kind}"
            raise UnsupportedError(
                f"a patched model cannot use {kind} as its cache. Pass none, an empty DynamicCache, "
                "or a cache that the patched model returned"
            )
        cache.__class__ = cls
        cls.__init__(cache, groups)
        return cache

    def ring(self, rule: Rule) -> Ring:
        return Ring(rule, self.room)

    def commit(self, ledger: Ledger) -> None:
        """Accept what the stores now hold, and note how far back they reach."""
        limit = min(self.ring(rule).limit for rule in self.rules)
        rows = tuple(
            row._replace(floor=max(row.floor, row.tokens - self.room - 1)) if row.tokens > limit else row
            for row in ledger.rows
        )
        self.ledger, self.is_torn = replace(ledger, rows=rows), False

    def make_room(self, columns: int, keep: int) -> None:
        """While recording, widen the rings so that the next `columns` can be taken back.

        Of a prompt, only the last `keep` columns, whose logits were asked for, can be drafts.
        """
        if self.recording_from is None:
            return
        end = self.ledger.columns + columns
        if keep and (self.expects_prompt or not self.ledger.columns):
            self.recording_from = max(self.recording_from, end - keep)
        if (needed := end - self.recording_from + self.usual_room) > self.room:
            self._resize(needed + min(needed, 4 * MAX_ROOM))

    def _resize(self, room: int) -> None:
        counts = np.array([row.tokens for row in self.ledger.rows])
        for store in self.each_store():
            store.move(self.ring(store.rule), Ring(store.rule, room), counts)
        self.room = room
        self.commit(self.ledger)

    def each_store(self) -> list[Store]:
        return [store for layer in self.stores for store in layer]

    @property
    def nbytes(self) -> int:
        """The memory allocated for keys and values."""
        return sum(store.nbytes for store in self.each_store())

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, `crop` can take back everything added since the last `crop`."""
        if self.recording_from is None:
            self.recording_from = self.ledger.columns

    def stop_past_recording(self) -> None:
        self.recording_from = None
        if self.room != self.usual_room and not self.is_torn:
            self._resize(self.usual_room)

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `-tokens_to_remove` tokens. A positive number is the length to keep."""
        amount, columns = int(tokens_to_remove), self.ledger.columns
        columns = min(amount, columns) if amount > 0 else max(columns + amount, 0)
        if not columns:
            self.reset()
            return
        if self.recurrent and columns < self.ledger.columns:
            raise RollbackError(
                "the states of linear-attention layers cannot go back; keep a copy.deepcopy of the cache"
            )
        self.ledger = self.ledger.rewind(columns)
        if self.recording_from is not None:
            self.recording_from = columns

    def batch_select_indices(self, indices: Any) -> None:
        if self.ledger.columns:
            rows = torch.arange(len(self.ledger.rows))[torch.as_tensor(indices, device="cpu")]
            for store in self.each_store():
                store.take_rows(rows)
            if self.recurrent:
                self.recurrent.reorder_cache(rows)
            self.ledger = replace(self.ledger, rows=tuple(self.ledger.rows[row] for row in rows.tolist()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.ledger.rows)).repeat_interleave(repeats))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.ledger.columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    @property
    def batch_size(self) -> int:
        return len(self.ledger.rows) or -1

    def update(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        raise UnsupportedError("this cache belongs to a model patched by hf_swa; an unpatched model cannot use it")

    def __len__(self) -> int:
        return len(self.groups)

    def __repr__(self) -> str:
        return f"WindowCache(tokens={self.ledger.columns}, bytes={self.nbytes})"
