"""Taking a layer's heads apart by group and putting them back, where its last group is rounded."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.rounding import rounded
from ..spec.pattern import HeadGroup

Groups = tuple[HeadGroup, ...]


def _make_order(groups: Groups, repeats: int, device: torch.device) -> list[Tensor]:
    order = [head * repeats + member for group in groups for head in group.heads for member in range(repeats)]
    back = [order.index(head) for head in range(len(order))]
    return [] if order == sorted(order) else [torch.tensor(x, device=device) for x in (order, back)]


_kept_order = functools.cache(torch.inference_mode(False)(_make_order))


def _order(groups: Groups, heads: int, device: torch.device) -> tuple[int, list[Tensor]]:
    """How many of `heads` each KV head has; and if the groups interleave, those heads by group, and back."""
    repeats = heads // sum([len(group.heads) for group in groups])
    return repeats, (_make_order if torch.compiler.is_compiling() else _kept_order)(groups, repeats, device)


def apart(groups: Groups, x: Tensor) -> Sequence[Tensor]:
    """Of [batch, query or KV heads, ...]."""
    if len(groups) == 1:
        return [x]
    repeats, order = _order(groups, x.shape[1], x.device)
    sizes = [len(group.heads) * repeats for group in groups]
    return (x.index_select(1, order[0]) if order else x).split_with_sizes(sizes, 1)


def together(groups: Groups, parts: list[Tensor], dim: int) -> Tensor:
    if len(groups) == 1:
        return parts[0]
    x = torch.cat(parts, dim)
    _, order = _order(groups, x.shape[dim], x.device)
    return x.index_select(dim, order[1]) if order else x


def as_written(groups: Groups, x: Tensor) -> Tensor:
    """Keys or values, as attention would read them from a cache."""
    if (kv_dtype := groups[-1].rule.kv_dtype) is None:
        return x
    *exact, last = apart(groups, x)
    return together(groups, [*exact, rounded(last, kv_dtype)], 1)
