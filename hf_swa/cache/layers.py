"""`cache.layers`: a cache's keys and values in Transformers' shape, for reading."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..errors import UnsupportedError
from .slots import Slots


def _held(slots: Slots, count: int, floor: int, pins: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that a head holds, and their slots. Taking back all that can be leaves a ring one token short."""
    first = min(max(max(count, floor + 1) - slots.window, slots.sinks), count)
    tokens = torch.cat([torch.arange(min(slots.sinks, count)), torch.arange(first, count)])
    left = pins[pins < first][: slots.pins]
    return torch.cat([tokens, left]), torch.cat([slots.ring(tokens), slots.main + torch.arange(len(left))])


class LayerView(CacheLayerMixin):
    """`keys` and `values` are copies, [batch, KV heads, tokens, width].

    They have the tokens that any head of the layer holds, oldest first, and end with the newest in every row. They are
    zero for a head that has dropped a token, and before a row's first.
    """

    supports_early_init = False

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.layer = cache, layer

    @property
    def is_initialized(self) -> bool:
        return self.cache.stores.of_layer[self.layer] is not None and self.cache.get_seq_length() > 0

    @property
    def is_sliding(self) -> bool:
        return all(rule.window for rule, _ in self.cache.groups[self.layer])

    @property
    def keys(self) -> Tensor | None:
        return self._entries()[:, :, :, 0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self._entries()[:, :, :, 1] if self.is_initialized else None

    def _entries(self) -> Tensor:
        store, state, groups = self.cache.stores.of_layer[self.layer], self.cache.state, self.cache.groups[self.layer]
        blocks, rows = store.blocks[self.layer], []
        for row, (count, floor) in enumerate(torch.cat([state.counts, state.floor], 1).tolist()):
            held = [_held(store.slots[block.rule], count, floor, state.pins[row].cpu()) for block in blocks]
            tokens = torch.cat([own for own, _ in held]).unique()
            entries = store.entries.new_zeros(len(tokens), store.heads, 2, store.entries.shape[2])
            for group, block, (own, slots) in zip(groups, blocks, held, strict=True):
                at = torch.searchsorted(tokens, own)[:, None], torch.tensor(group.heads[: block.heads])
                entries[at] = store.read(block, slots[None], slice(row, row + 1))[0].transpose(0, 1)
            rows.append(entries)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").transpose(1, 2)

    def get_seq_length(self) -> int:
        return self.cache.get_seq_length()

    def get_max_length(self) -> int:
        return self.cache.get_max_length()

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("this cache belongs to a model patched by hf_swa; an unpatched model cannot use it")

    lazy_initialization = get_mask_sizes = reset = reorder_cache = update


class ShellLayer(LayerView):
    """Of a stock cache that stands for ours. That cache asks each layer in turn, and the first acts for all."""

    def _pass_on(self, name: str, *arguments: Any) -> None:
        if not self.layer:
            getattr(self.cache, name)(*arguments)

    reset = functools.partialmethod(_pass_on, "reset")
    crop = functools.partialmethod(_pass_on, "crop")
    reorder_cache = functools.partialmethod(_pass_on, "reorder_cache")
    batch_repeat_interleave = functools.partialmethod(_pass_on, "batch_repeat_interleave")
    batch_select_indices = functools.partialmethod(_pass_on, "batch_select_indices")
    activate_past_recording = functools.partialmethod(_pass_on, "activate_past_recording")
