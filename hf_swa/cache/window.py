"""The cache that Transformers sees."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from ..errors import InputError, RollbackError, UnsupportedError
from ..spec.pattern import Layers
from ..spec.sizes import MAX_ROOM, grown, usual_room
from .checks import require
from .layers import LayerView, ShellLayer
from .slots import Capacity
from .state import BatchState
from .store import Store
from .stores import Stores


class Extent(NamedTuple):
    """What the host knows of a batch without asking the device."""

    columns: int = 0
    tokens: int = 0  # no row's document has more
    position: int = -1  # the highest that the host has seen or counted to
    fewest: int = 0  # no row's document has fewer


class RecurrentStates(DynamicCache):
    """The stock cache of a model's linear-attention layers. Keys and values pass through it."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class WindowCache(Cache):
    """The cache of a patched model. Its attention function reads and writes the stores; `update` is never used.

    With a `max_cache_len` it is static: its tensors keep their shapes and addresses, and a step changes nothing else.
    """

    is_croppable = True
    offloading = False
    layer_class_to_replicate = None

    def __init__(self, groups: Layers, max_cache_len: int | None = None) -> None:
        self.groups, self.static_length = groups, max_cache_len
        self.usual_room = usual_room(groups)
        self.recording_from: int | None = None  # the first column that a caller may still take back
        self.clear()

    def clear(self) -> None:
        self.stores = Stores(self.groups, Capacity(self.static_length or 0, 0, self.usual_room), self.is_compileable)
        self.state: BatchState | None = None
        self._begin()

    def _begin(self) -> None:
        self.extent = Extent()  # a static cache does not keep it up
        self.recurrent: RecurrentStates | None = None
        self.is_past_switch = False  # its keys have longrope's second frequencies
        self.has_cut_gradient = False  # keys that had one were packed
        self.is_torn = False  # a call has written to the stores and not finished
        if self.recording_from is not None:
            self.recording_from = 0

    def reset(self) -> None:
        if self.static_length is None or self.state is None:
            self.clear()
            return
        self._begin()
        empty = BatchState.empty(self.batch_size, self.state.sinks, 0, self.state.counts.device)
        self.commit(empty.widened(self.static_length, self.capacity.pins).but(text=self.state.text))
        for store in self.stores.each():
            store.make_writable(store.entries)
            store.entries.zero_()

    @classmethod
    def adopt(cls, cache: Any, groups: Layers, config: Any, asked: int = 0) -> "WindowCache":
        """Check a caller's cache. An empty stock one becomes ours in place, as the caller may hold on to it."""
        if (inner := getattr(cache, "swa_cache", None)) is not None:
            if torch.compiler.is_compiling():
                cache = inner
            else:
                cache.__class__, cache.__dict__ = cls, vars(inner)
        if isinstance(cache, WindowCache):
            if cache.is_torn:
                raise InputError("this cache was being written by a call that failed; start again with a new cache")
            if cache.groups is not groups and cache.groups != groups:
                raise InputError("this cache was filled under another pattern; start again with a new cache")
            return cache
        kind = type(cache)
        if kind not in (DynamicCache, StaticCache) or cache.offloading or cache.get_seq_length():
            name = kind.__name__
            if kind in (DynamicCache, StaticCache):
                name = f"{'an offloaded' if cache.offloading else 'an already filled'} {name}"
            raise UnsupportedError(
                f"a patched model cannot use {name} as its cache. Pass none, an empty DynamicCache or StaticCache, "
                "or a cache that the patched model returned"
            )
        length = None
        if kind is StaticCache:
            length = max(getattr(layer, "max_cache_len", 0) for layer in cache.layers)
            if all(cache.is_sliding) and length == config.sliding_window:  # it has forgotten what it was `asked` for
                length = asked or max(length, config.max_position_embeddings)
        if torch.compiler.is_compiling():  # which cannot change a class, so until an eager call it is a shell
            cache.swa_cache = inner = cls(groups, length)
            cache.layers = [ShellLayer(inner, layer) for layer in range(len(groups))]
            return inner
        cache.__class__ = cls
        del vars(cache)["layers"]
        cls.__init__(cache, groups, length)
        return cache

    @property
    def is_compileable(self) -> bool:
        return self.static_length is not None

    @property
    def layers(self) -> list[Any]:
        recurrent = self.recurrent.layers if self.recurrent else None
        return [recurrent[n] if recurrent and not own else LayerView(self, n) for n, own in enumerate(self.groups)]

    @property
    def is_linear(self) -> list[bool]:
        return [not groups for groups in self.groups]

    def read_extent(self) -> Extent:
        """For a static cache this waits for the device."""
        if self.static_length is None or self.state is None:
            return self.extent
        tokens = int(self.state.counts.max())
        return Extent(int(self.state.columns[0]), tokens, tokens - 1)

    @property
    def capacity(self) -> Capacity:
        return self.stores.capacity

    def store(self, layer: int, batch: int, like: Tensor) -> Store:
        """To be written with keys such as `like`."""
        self.is_torn = True
        return self.stores.writable(layer, batch, like)

    def share_stores(self, kinds: Sequence[Hashable]) -> None:
        """For decoding: between the layers of one kind."""
        if self.stores.kinds is None and self.state is not None:
            self.stores.kinds = [*kinds, *kinds]  # of each section
            self._resize(self.capacity)

    def commit(self, state: BatchState) -> None:
        """Accept what the stores now hold."""
        old, self.is_torn = self.state, False
        if self.static_length is None:
            self.state = state
        elif old is not None and all(a.shape == b.shape for a, b in zip(old, state, strict=True)) and _is_writable(old):
            old.overwrite(state)
        else:
            self.state = BatchState(*(x.clone() for x in state))
            for tensor in () if torch.compiler.is_compiling() else self.state:
                torch._dynamo.mark_static_address(tensor)

    def reserve(self, tokens: int, pins: int = 0) -> None:
        capacity = self.capacity
        if tokens > capacity.tokens or pins > capacity.pins:
            more = grown(tokens) if tokens > capacity.tokens else capacity.tokens
            self._resize(Capacity(more, max(pins, capacity.pins), capacity.room))

    def _resize(self, capacity: Capacity) -> None:
        if self.state is not None:
            state, self.is_torn = self._settled() if capacity.room != self.capacity.room else self.state, True
            self.stores.resize(capacity, state.counts)
            self.commit(state)
        self.stores.capacity = capacity

    def _settled(self) -> BatchState:
        assert self.state is not None
        limit = min(slots.sinks + slots.window for slots in self.stores.slots()) + self.capacity.room
        return self.state.settled(limit, self.capacity.room)

    def make_room(self, columns: int, drafts: int | None) -> None:
        """While recording, widen the rings so that the next `columns`, or only their `drafts`, can be taken back."""
        if self.recording_from is None:
            return
        end = self.extent.columns + columns
        if drafts:
            self.recording_from = max(self.recording_from, end - drafts)
        if (needed := end - self.recording_from + self.usual_room) > self.capacity.room:
            self._resize(self.capacity._replace(room=needed + min(needed, 4 * MAX_ROOM)))

    def hide(self, stop: Tensor, columns: int, may_read: bool) -> None:
        """Take back each row's tokens from column `stop` on, of the `columns` seen. They become padding."""
        before = self._settled()
        after = before.rewound(stop, columns, may_read)
        is_same = may_read and torch.equal(before.counts, after.counts)
        if self.recurrent and not is_same:
            message = "the states of linear-attention layers cannot go back; keep a copy.deepcopy of the cache"
            require(before.counts == after.counts, may_read, RollbackError, message)
        if is_same:
            return
        if (moves := self.stores.moves(before.counts, after.counts)) is not None:
            for store in self.stores.each():
                self.store(store.layers[0], store.batch, store.entries).move(None, *moves)
        if self.static_length is None:
            self.extent = Extent(*self.extent[:3])
        self.commit(after)

    @property
    def nbytes(self) -> int:
        """The memory allocated for keys and values."""
        return sum(store.nbytes for store in self.stores.each())

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, `crop` can take back everything added since the last `crop`. A static cache cannot widen."""
        if self.recording_from is None and self.static_length is None:
            self.recording_from = self.extent.columns

    def stop_past_recording(self) -> None:
        self.recording_from = None
        if self.capacity.room != self.usual_room and not self.is_torn:
            self._resize(self.capacity._replace(room=self.usual_room))

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `-tokens_to_remove` tokens. A positive number is the length to keep."""
        if amount := int(tokens_to_remove):
            seen = self.get_seq_length()
            self._crop(min(amount, seen) if amount > 0 else max(seen + amount, 0), seen)
        if self.recording_from is not None:
            self.recording_from = self.extent.columns

    def _crop(self, columns: int, seen: int) -> None:
        if not columns or self.state is None:
            self.reset()
            return
        stop = torch.full_like(self.state.columns, columns)
        self.hide(stop, seen, may_read=True)
        padding = self.state.padding & (torch.arange(self.state.padding.shape[1], device=stop.device) < stop)
        if self.static_length is None:
            padding = padding[:, : int(padding.any(0).nonzero()[-1]) + 1 if padding.any() else 0].clone()
        self.commit(self.state.but(columns=stop, padding=padding))
        fewest, most = map(int, self.state.counts.aminmax())
        self.extent = Extent(columns, most, self.extent.position, fewest)

    def batch_select_indices(self, indices: Any) -> None:
        if self.state is not None:
            device = self.state.counts.device
            rows = torch.arange(self.batch_size, device=device)[torch.as_tensor(indices, device=device)]
            self.stores.take_rows(rows)
            if self.recurrent:
                self.recurrent.reorder_cache(rows)
            self.commit(BatchState(*(x[rows] for x in self.state)))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.read_extent().columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.static_length or -1

    @property
    def batch_size(self) -> int:
        return -1 if self.state is None else self.state.counts.shape[0]

    def __len__(self) -> int:
        return len(self.groups)

    def __repr__(self) -> str:
        return f"WindowCache(tokens={self.get_seq_length()}, bytes={self.nbytes})"


def _is_writable(state: BatchState) -> bool:
    return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not state.counts.is_inference()
