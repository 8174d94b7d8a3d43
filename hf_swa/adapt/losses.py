"""Losses from hidden states, in pieces, so that the logits of all positions never exist at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

ROWS_AT_ONCE = 256
Head = Callable[[Tensor], Tensor]


def _mean(piece: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, target: Tensor) -> Tensor:
    """Of no rows, zero. Each piece's logits are recomputed for the backward pass instead of kept."""
    if len(hidden) <= ROWS_AT_ONCE:
        return piece(hidden, target) / max(len(hidden), 1)
    pairs = zip(hidden.split(ROWS_AT_ONCE), target.split(ROWS_AT_ONCE), strict=True)
    return torch.stack([checkpoint(piece, *pair, use_reentrant=False) for pair in pairs]).sum() / len(hidden)


def divergence(head: Head, student: Tensor, teacher: Tensor) -> Tensor:
    """Mean KL(teacher || student)."""

    def piece(student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = (head(hidden).log_softmax(-1, dtype=torch.float32) for hidden in (student, teacher))
        return F.kl_div(student, teacher, log_target=True, reduction="sum")

    return _mean(piece, student, teacher)


def cross_entropy(head: Head, hidden: Tensor, next_ids: Tensor) -> Tensor:
    return _mean(lambda rows, ids: F.cross_entropy(head(rows).float(), ids, reduction="sum"), hidden, next_ids)
