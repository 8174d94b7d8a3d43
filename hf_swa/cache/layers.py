"""`cache.layers`: a cache's keys and values in Transformers' shape, for reading."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..errors import UnsupportedError
from ..kernels.rounding import unpack
from .slots import Slots
from .stores import sections


def _held(slots: Slots, count: int, floor: int, pins: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that a head holds, and their slots. Taking back all that can be leaves a ring one token short."""
    first = min(max(max(count, floor + 1) - slots.window, slots.sinks), count)
    tokens = torch.cat([torch.arange(min(slots.sinks, count)), torch.arange(first, count)])
    left = pins[pins < first][: slots.pins]
    return torch.cat([tokens, left]), torch.cat([slots.ring(tokens), slots.main + torch.arange(len(left))])


class LayerView(CacheLayerMixin):
    """`keys` and `values` are copies, [batch, KV heads, tokens, width].

    They have the tokens that any head of the layer holds, oldest first, and end with the newest in every row. They are
    zero for a head that has dropped a token, and before a row's first. Rounded heads are unpacked.
    """

    supports_early_init = False

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.layer = cache, layer

    @property
    def is_initialized(self) -> bool:
        last = sections(self.cache.groups, self.layer)[-1]
        return self.cache.stores.of_layer[last] is not None and self.cache.get_seq_length() > 0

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
        stores, state, groups = self.cache.stores, self.cache.state, self.cache.groups[self.layer]
        numbers, rows = sections(self.cache.groups, self.layer), []
        blocks = [(stores.of_layer[n], block) for n in numbers for block in stores.of_layer[n].blocks[n]]
        dtype = next((x.entries.dtype for x in stores.each() if x.entries.is_floating_point()), torch.float32)
        for row, (count, floor) in enumerate(torch.cat([state.counts, state.floor], 1).tolist()):
            held = [_held(store.slots[block.rule], count, floor, state.pins[row].cpu()) for store, block in blocks]
            tokens, found = torch.cat([own for own, _ in held]).unique(), []
            for (rule, _), (store, block), (_, slots) in zip(groups, blocks, held, strict=True):
                read = store.read(block, slots[None], slice(row, row + 1))[0].transpose(0, 1)
                found.append(unpack(read, rule.kv_dtype, dtype) if rule.kv_dtype else read)
            entries = found[0].new_zeros(len(tokens), sum(x.shape[1] for x in found), *found[0].shape[2:])
            for (_, heads), (own, _), read in zip(groups, held, found, strict=True):
                entries[torch.searchsorted(tokens, own)[:, None], torch.tensor(heads[: read.shape[1]])] = read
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
