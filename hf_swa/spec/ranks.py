"""Dividing a pattern's heads among tensor-parallel ranks.

A layer's KV heads are cut into one run, or *shard*, for each rank, and any rank may take any shard. vLLM gives all
ranks the same cache layers, here *slots*. So each rank fills the slots of a rule with its own groups of heads, largest
first, whichever model layers those belong to.
"""

from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

from ..errors import InputError
from .pattern import HeadGroup, Layers, Rule

PASSES = 4


class Placement(NamedTuple):
    shards: list[list[int]]  # [layer][rank]
    layers: list[Layers]  # of each rank, with its heads numbered from 0

    def tenants(self, rank: int, rule: Rule) -> list[tuple[int, tuple[int, ...]]]:
        """The layer and the heads in each slot that this rank uses."""
        found = [(n, x.heads) for n, groups in enumerate(self.layers[rank]) for x in groups if x.rule == rule]
        return sorted(found, key=lambda tenant: -len(tenant[1]))

    def slots(self) -> dict[Rule, list[int]]:
        """How many heads each slot has room for."""
        rules = dict.fromkeys(group.rule for own in self.layers for groups in own for group in groups)
        sizes = {
            rule: [[len(heads) for _, heads in self.tenants(rank, rule)] for rank in range(len(self.layers))]
            for rule in rules
        }
        return {rule: list(map(max, zip_longest(*each, fillvalue=0))) for rule, each in sizes.items()}


def place(layers: Layers, ranks: int, may_move: bool = True) -> Placement:
    """Gives each rank about as many full heads as any other, in groups of the same sizes."""
    cut = [_cut(groups, ranks) for groups in layers]
    shards = [list(range(ranks)) for _ in layers]
    # For each rank, rule and n, how many of its groups have more than n heads. Where ranks agree, no room is wasted.
    needs = [[Counter((rule, n) for rule, heads in x for n in range(len(heads))) for x in each] for each in cut]
    loads: list[Counter[tuple[Rule, int]]] = [Counter() for _ in range(ranks)]
    for turn in range(PASSES * may_move):
        for own, need in zip(shards, needs, strict=True):
            for load, shard in zip(loads, own, strict=True):
                load.subtract(need[shard] if turn else ())
            free = list(range(ranks))
            for shard in sorted(range(ranks), key=lambda shard: sum(rule.pins for rule, _ in need[shard])):
                lasting = [key for key in need[shard] if not key[0].pins]
                rank = min(free, key=lambda rank: sum(loads[rank][key] for key in lasting))
                free.remove(rank)
                own[rank] = shard
                loads[rank].update(need[shard])
    return Placement(
        shards, [tuple(each[own[rank]] for each, own in zip(cut, shards, strict=True)) for rank in range(ranks)]
    )


def _cut(groups: tuple[HeadGroup, ...], ranks: int) -> list[tuple[HeadGroup, ...]]:
    """With more ranks than heads, several shards are copies of one head."""
    count = sum(len(heads) for _, heads in groups)
    if count % ranks and ranks % count:
        raise InputError(f"a layer's {count} KV heads do not divide among {ranks} ranks")
    size, shards = max(count // ranks, 1), []
    for first in (shard * count // ranks for shard in range(ranks)):
        own = [HeadGroup(rule, tuple(x - first for x in heads if 0 <= x - first < size)) for rule, heads in groups]
        shards.append(tuple(group for group in own if group.heads))
    return shards
