"""Losses from hidden states, in pieces, so that the logits of all positions never exist at once."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.pieces import ROWS_AT_ONCE

Head = Callable[[Tensor], Tensor]


def _mean(piece: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, target: Tensor) -> Tensor:
    """Of no rows, zero. The head is frozen, so each piece's gradient is taken at once and its logits can go."""
    if len(hidden) <= ROWS_AT_ONCE or not hidden.requires_grad:
        return torch.stack([piece(*pair) for pair in _pairs(hidden, target)]).sum() / max(len(hidden), 1)
    losses, gradients = [], []
    for rows, wanted in _pairs(hidden.detach(), target):
        loss = piece(rows.requires_grad_(), wanted)
        gradients.append(torch.autograd.grad(loss, rows)[0])
        losses.append(loss.detach())
    zero = ((hidden - hidden.detach()) * torch.cat(gradients)).sum()  # whose gradient is those
    return (torch.stack(losses).sum() + zero) / len(hidden)


def _pairs(hidden: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(hidden.split(ROWS_AT_ONCE), target.split(ROWS_AT_ONCE), strict=True)


def divergence(head: Head, student: Tensor, teacher: Tensor) -> Tensor:
    """Mean KL(teacher || student)."""

    def piece(student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = (head(hidden).log_softmax(-1, dtype=torch.float32) for hidden in (student, teacher))
        return F.kl_div(student, teacher, log_target=True, reduction="sum")

    return _mean(piece, student, teacher)


def cross_entropy(head: Head, hidden: Tensor, next_ids: Tensor) -> Tensor:
    return _mean(lambda rows, ids: F.cross_entropy(head(rows).float(), ids, reduction="sum"), hidden, next_ids)
