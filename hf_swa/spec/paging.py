"""How a pattern's slots share the blocks of vLLM's cache.

All blocks have one size in bytes. A *group* of slots with one rule has a block table, and a block holds some tokens of
all its slots. What a group leaves empty in a block is lost, so the groups and their tokens are chosen to fill it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .pattern import Rule

WINDOW_BLOCKS, FULL_BLOCKS = (16, 32), range(16, 129, 16)  # in tokens; a prefix is found to a multiple of both
MOST_GROUPS = 12  # of one rule
GROUP_COST = 0.004  # each takes time at every step, and must save this share of the memory
SLOW_COST = 0.07  # and a block without the faster kernel this ...
LEAST_USED = 0.92  # ... unless the faster would use less than this of the memory at the full length


class Demand(NamedTuple):
    rule: Rule
    slots: Sequence[int]  # the bytes of a token in each, largest first
    blocks: Sequence[int]  # the numbers of tokens that a block may have
    quick: int = 1  # multiples of this have a faster kernel


class Group(NamedTuple):
    rule: Rule
    slots: tuple[int, ...]  # their numbers in the demand
    block: int  # tokens
    page: int  # bytes


def least_chunk(windows: Iterable[int | None]) -> int:
    """The tokens of a prompt that a step may take however full the cache is."""
    return max(min(filter(None, windows), default=0) // 16, 16)


def blocks_held(rule: Rule, block: int, length: int, in_flight: int) -> int:
    """The most that a request of `length` tokens holds in a group, with `in_flight` tokens being computed."""
    whole = -(-length // block)
    if rule.window is None:
        return whole
    return min(-(-rule.sinks // block) + -(-(rule.window + in_flight - 2) // block) + 1, whole)


def request_bytes(groups: Sequence[Group], length: int, in_flight: int = 1) -> int:
    return max(x.page for x in groups) * sum(blocks_held(x.rule, x.block, length, in_flight) for x in groups)


def plan_groups(demands: Sequence[Demand], length: int) -> list[Group]:
    """The grouping that wastes least, both at `length` and at a few windows."""
    windows = [demand.rule.window for demand in demands if demand.rule.window]
    lengths = {length, min(4 * min(windows, default=length), length)}
    needed = {n: sum(sum(x.slots) * x.rule.keys(n) for x in demands) for n in lengths}

    def held(groups: list[Group]) -> float:
        return sum(blocks_held(x.rule, x.block, n, 1) / needed[n] for x in groups for n in lengths)

    def cost(groups: list[Group]) -> float:
        shares = [request_bytes(groups, n) / needed[n] for n in sorted(lengths)]
        is_slow = any(group.block % x.quick for x in demands for group in groups if group.rule == x.rule)
        is_poor = is_slow or shares[-1] > 1 / LEAST_USED
        return 0.2 * shares[0] + 0.8 * shares[-1] + GROUP_COST * len(groups) + SLOW_COST * is_poor

    options = [
        sorted((_divide(demand, count, block) for count in _counts(demand) for block in demand.blocks), key=held)
        for demand in demands
    ]
    pages = [[max(group.page for group in groups) for groups in each] for each in options]
    rooms = {page for each in pages for page in each if page >= max(map(min, pages))}
    plans = (
        [
            group
            for each, sizes in zip(options, pages, strict=True)
            for group in next(groups for groups, page in zip(each, sizes, strict=True) if page <= room)
        ]
        for room in sorted(rooms)
    )
    return min(plans, key=cost)


def _counts(demand: Demand) -> range:
    return range(1, min(len(demand.slots), MOST_GROUPS) + 1)


def _divide(demand: Demand, count: int, block: int) -> list[Group]:
    """Into groups of about the same size."""
    members: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for slot, size in enumerate(demand.slots):
        least = sizes.index(min(sizes))
        members[least].append(slot)
        sizes[least] += size
    return [Group(demand.rule, tuple(own), block, size * block) for own, size in zip(members, sizes, strict=True)]
