"""What the next decode steps do to the rings: where each token goes, what it sees, and how its anchors turn.

It is computed on the device from the rows' counts. An eager step is bound by the number of calls that the host makes,
so where the next positions are known, one set of calls serves many steps.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache import WindowCache
from ..cache.slots import NOWHERE, Slots
from ..cache.state import BatchState, Placement
from ..kernels.memo import Memo
from ..models.rotary import Rotary, Rotation

AHEAD = 32


class _Ring(NamedTuple):
    """For the heads of one rule. Each tensor is [steps, batch, ...]."""

    slot: Tensor  # of the new token
    length: Tensor  # how many slots it sees
    spare: Tensor | None = None  # where the token goes that it replaces
    anchors: Tensor | None = None  # the slots of the sinks and the pins that are beyond the window
    distances: Tensor | None = None  # from which it sees those


class Schedule(Memo):
    """A step for each column of `placement`; `step` is the current one."""

    def __init__(self, placement: Placement, after: BatchState, cache: WindowCache) -> None:
        super().__init__()
        self.index, self.positions = placement.indices.T.unsqueeze(2), placement.positions.T.unsqueeze(2)
        self.after, self.slots, self.step = after, cache.stores.slots(), 0
        self.rings = [self._ring(slots, rule.pins) for rule, slots in zip(cache.stores.rules, self.slots, strict=True)]
        self.distances = next((ring.distances for ring in self.rings if ring.distances is not None), None)
        self.follows: BatchState | None = None  # the state that its next step would start from

    def _ring(self, slots: Slots, has_anchors: bool) -> _Ring:
        index = self.index
        length = (index + 1).clamp(1, slots.main)
        if not slots.room:
            return _Ring(index, length)
        gone = index - slots.window
        is_early = gone < slots.sinks
        ring = _Ring(slots.ring(index), length, slots.spare(gone).masked_fill(is_early, NOWHERE))
        if not (has_anchors and slots.sinks + slots.pins):
            return ring
        order = torch.arange(slots.sinks, device=index.device).expand(*index.shape[:2], -1)
        anchors, distances = order.masked_fill(is_early, NOWHERE), slots.main - 1 - order
        if slots.pins:
            order, has_left = torch.arange(slots.pins, device=index.device), self.after.pins <= gone
            left = has_left.sum(2, keepdim=True)
            anchors = torch.cat([anchors, torch.where(has_left, order + slots.main, NOWHERE)], 2)
            distances, length = torch.cat([distances, left - order + (slots.window - 1)], 2), length + left
        return _Ring(ring.slot, length, ring.spare, anchors, distances)

    def lengths(self, device: torch.device) -> Tensor:
        """[batch, rules]"""
        lengths = self.once(device, lambda: torch.cat([ring.length for ring in self.rings], 2).to(device, torch.int32))
        return lengths[self.step]

    def table(self, is_wrapped: bool, rotates: bool, device: torch.device) -> Tensor:
        """For `Store.begin_step`."""
        return self.once((is_wrapped, rotates, device), lambda: self._table(is_wrapped, rotates).to(device))[self.step]

    def _table(self, is_wrapped: bool, rotates: bool) -> Tensor:
        columns, count = [], self.distances.shape[2] if self.distances is not None and rotates else 0
        nowhere = torch.full_like(self.index, NOWHERE)
        for slot, _, spare, anchors, _ in self.rings:
            columns += [2 * slot, 2 * slot + 1]
            if is_wrapped:
                spare = nowhere if spare is None else 2 * spare
                moved = nowhere.expand(-1, -1, count) if anchors is None or not count else 2 * anchors
                columns += [moved, spare, spare + 1, moved]
        return torch.cat(columns, 2).view(nowhere.shape[0], -1, (2 + count) * (1 + is_wrapped)).mT.contiguous()

    def rotation(self, name: Any, rotary: Rotary, device: torch.device) -> Rotation:
        """Moves each anchor forward to its distance from the row's query: [anchors, 1, batch, 1, 1, width]."""
        held = self._memo.get((name, device))
        if held is None or held[0] is not rotary.inv_freq:  # a cast has replaced the frequencies
            held = self._memo[name, device] = rotary.inv_freq, self._rotation(rotary, device)
        return held[1].at(self.step)

    def _rotation(self, rotary: Rotary, device: torch.device) -> Rotation:
        assert self.distances is not None
        (steps, batch, count), state = self.distances.shape, self.after
        anchors = torch.cat([state.sink_positions[:, :-1], state.pin_positions], 1).expand(steps, -1, -1)
        at = torch.cat([self.positions, anchors, self.distances], 2).to(device).mT
        query, keys, apart = rotary.angles(at).split_with_sizes([1, count, count], 1)
        return rotary.rotation((query - keys - apart).reshape(steps, count, 1, batch, 1, 1, -1))


_running: weakref.WeakKeyDictionary[WindowCache, Schedule] = weakref.WeakKeyDictionary()


def counted_step(cache: WindowCache, before: BatchState, after: BatchState) -> Schedule:
    """For a step in which every row gets a real token, at the position that the cache counts."""
    schedule = _running.get(cache)
    is_next = schedule is not None and schedule.follows is before and schedule.slots == cache.stores.slots()
    if schedule is not None and is_next and schedule.step + 1 < len(schedule.index):
        schedule.step += 1
    else:
        schedule = _running[cache] = Schedule(*before.advance(1 if cache.capacity.pins else AHEAD, None, None), cache)
    schedule.follows = after
    return schedule
