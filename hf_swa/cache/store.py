"""Keys and values. Attention reaches them only through a `Store`'s methods, whatever their heads' rules."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.rotary import Rotation
from ..spec.pattern import HeadGroup, Rule
from .slots import Capacity, Slots


class Block(NamedTuple):
    """The entries [batch, heads, slots] of the heads in one layer that share a rule."""

    rule: int  # an index into the store's
    first: int
    heads: int
    slots: int


@torch.library.custom_op("hf_swa::write_after", mutates_args=("entries",))
def _write_after(entries: Tensor, rows: Tensor, values: Tensor, result: Tensor) -> None:
    """Tied to the step's `result`. A compiler would else move it ahead of attention, and so copy the store."""
    entries.index_copy_(0, rows, values)


class Store:
    """The rings and the growing storage of one layer, or of several that are alike, in one tensor.

    So one kernel call serves a layer with both, and what a step does to every layer is done once.
    Entry `n` is rows `2 * n`, the key, and `2 * n + 1`. Entry 0 takes the writes that go nowhere.
    """

    def __init__(
        self,
        groups: dict[int, tuple[HeadGroup, ...]],
        rules: tuple[Rule, ...],
        capacity: Capacity,
        shape: tuple[int, int],
        like: Tensor,
    ) -> None:
        """`shape` is (batch, heads). Under tensor parallelism those are a share of the heads that `groups` names."""
        self.layers, self.slots = list(groups), [Slots.of(rule, capacity) for rule in rules]
        (self.batch, self.heads), device, end = shape, like.device, 1
        self.blocks: dict[int, list[Block]] = {}
        self.orders: dict[int, list[Tensor]] = {}  # if a layer's groups interleave: its heads by group, and back
        table = []
        for layer, own in groups.items():
            self.blocks[layer], places = [], []
            for rule, members in own:
                number, count = rules.index(rule), len(members) if len(own) > 1 else self.heads
                size = self.slots[number].size
                self.blocks[layer].append(Block(number, end, count, size))
                places += [[number, end + place * size, count * size] for place in range(count)]
                end = end + self.batch * count * size
            order = [head for group in own for head in group.heads][: self.heads]
            back = [order.index(head) for head in range(self.heads)]
            table.append([places[place] for place in back])
            self.orders[layer] = (
                [] if order == sorted(order) else [torch.tensor(x, device=device) for x in (order, back)]
            )
        self.sizes = [[size for block in blocks for size in block[1:]] for blocks in self.blocks.values()]
        self.rules_used = sorted({block.rule for blocks in self.blocks.values() for block in blocks})
        rule_of, first, stride = torch.tensor(table, device=device).unsqueeze(1).unbind(3)
        rows = torch.arange(self.batch, device=device).unsqueeze(1)
        self.entries = like.new_zeros(2 * end, 1, like.shape[-1])
        # Each [layers, batch, heads]: the row of a head's first key, and its place in a table [batch x rules].
        self.starts, self.owners = (
            ((first + rows * stride) * 2).contiguous(),
            (rule_of + rows * len(rules)).contiguous(),
        )

    @property
    def nbytes(self) -> int:
        return self.entries[2:].nbytes

    def tensors(self) -> tuple[Tensor, ...]:
        return self.entries, self.starts, self.owners, *(x for order in self.orders.values() for x in order)

    def make_writable(self, like: Tensor) -> None:
        """A cache may be continued in another dtype, on another device, or under another grad mode."""
        held = self.entries
        is_frozen = held.is_inference() and not torch.is_inference_mode_enabled()
        if is_frozen or held.dtype != like.dtype or held.device != like.device:
            self.entries = held.to(like, copy=True)
            self.starts, self.owners = (x.to(like.device, copy=True) for x in (self.starts, self.owners))
            self.orders = {layer: [x.to(like.device) for x in order] for layer, order in self.orders.items()}
        elif held.requires_grad and not torch.is_grad_enabled():
            self.entries = held.clone()

    def view(self, block: Block) -> Tensor:
        """[batch, heads, slots, 2, width]"""
        _, first, heads, slots = block
        return self.entries[2 * first : 2 * (first + self.batch * heads * slots)].view(self.batch, heads, slots, 2, -1)

    def _rows(self, slots: Tensor, layer: int | None, batch: slice) -> Tensor:
        """From slots [rows, rules, n] to their keys' rows, [layers, rows, heads, n]."""
        layers = slice(None) if layer is None else slice(self.layers.index(layer), self.layers.index(layer) + 1)
        slots = slots.to(self.starts.device).flatten(0, 1)[self.owners[layers, : slots.shape[0]]]
        return torch.add(self.starts[layers, batch, :, None], slots, alpha=2).clamp(min=0)

    def write(self, layer: int, slots: Tensor, batch: slice, k: Tensor, v: Tensor) -> None:
        rows = self._rows(slots, layer, batch)[0]
        self.entries[rows] = k.unsqueeze(3)
        self.entries[rows + 1] = v.unsqueeze(3)

    def move(self, layer: int | None, source: Tensor, target: Tensor, batch: slice = slice(None)) -> None:
        """Within one layer, or all."""
        rows = self._rows(torch.cat([source, target], 2), layer, batch)
        source, target = torch.stack([rows, rows + 1]).chunk(2, -1)
        self.entries[target] = self.entries[source]

    def read(self, block: Block, slots: Tensor | int, batch: slice) -> Tensor:
        """[rows, heads, n, 2, width], from slots [rows, n], or as a view of the first `n`."""
        held = self.view(block)[batch]
        if not isinstance(slots, Tensor):  # autograd would find a view changed by the write that follows
            return held[:, :, :slots].clone() if torch.is_grad_enabled() else held[:, :, :slots]
        rows = torch.arange(held.shape[0], device=held.device).unsqueeze(1)
        return held.transpose(1, 2)[rows, slots.to(held.device).clamp(0, block.slots - 1)].transpose(1, 2)

    def begin_step(self, table: Tensor, rotation: Rotation | None) -> tuple[list[Tensor], tuple[Tensor, Tensor] | None]:
        """Move every layer's anchors to their distance from the new token. `end_step` puts them back.

        `table` is [n, batch x rules], in rows from a head's first: the new key and value, then each anchor's key; and
        if a ring has come round, where the former contents of all those belong after the step.
        Returns each layer's rows for `write_token`, and what `end_step` needs.
        """
        rows = (table.gather(1, self.owners.view(1, -1).expand(table.shape[0], -1)) + self.starts.view(-1)).clamp_(
            min=0
        )
        new = list(
            rows[:2].view(2, len(self.layers), -1).transpose(0, 1).reshape(-1, 2 * self.batch, self.heads).unbind()
        )
        if rows.shape[0] == 2:
            return new, None
        rows, afterwards = rows.view(2, -1).unbind()
        former, first = self.entries.index_select(0, rows), 2 * self.starts.numel()
        if rotation is not None:
            anchors = rotation.apply(former[first:].view(-1, *self.starts.shape, *former.shape[1:]))
            self.entries.index_copy_(0, rows[first:], anchors.flatten(0, 3))
        return new, (afterwards, former)

    def write_token(self, rows: Tensor, both: Tensor) -> Tensor:
        """`both` is every row's key, then every row's value. Returns the entries to attend to."""
        return self.entries.index_put_((rows,), both)

    def end_step(self, afterwards: Tensor, former: Tensor, result: Tensor) -> None:
        if torch.compiler.is_compiling():
            _write_after(self.entries, afterwards, former, result)
        else:
            self.entries.index_copy_(0, afterwards, former)

    def copy_layer(self, layer: int, other: "Store", counts: Tensor) -> None:
        """From a store that may have less space, or another room for rolling back."""
        for block, own in zip(other.blocks[layer], self.blocks[layer], strict=True):
            source, target, a, b = other.view(block), self.view(own), other.slots[block.rule], self.slots[own.rule]
            target[:, :, : a.main] = source[:, :, : a.main]
            target[:, :, b.main : b.main + a.pins] = source[:, :, a.main : a.main + a.pins]
            if a.room:
                tokens = (
                    counts.to(source.device) - a.window - torch.arange(1, min(a.room, b.room) + 1, device=source.device)
                )
                rows = torch.arange(self.batch, device=source.device).unsqueeze(1)
                target.transpose(1, 2)[rows, b.spare(tokens)] = source.transpose(1, 2)[rows, a.spare(tokens)]

    def copy_rows(self, other: "Store", rows: Tensor) -> None:
        """From a store of the same layers and slots, which may be this one."""
        rows = rows.to(self.entries.device)
        for layer, blocks in self.blocks.items():
            for block, own in zip(other.blocks[layer], blocks, strict=True):
                self.view(own).copy_(other.view(block).index_select(0, rows))
