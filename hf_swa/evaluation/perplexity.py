"""Perplexity, from a text streamed through the model's cache, so that only one step's logits exist at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..console import progress
from ..data.prompts import Frame
from ..planning.pieces import ROWS_AT_ONCE
from ..runtime.prefill import chunk_tokens
from .reading import Reader

BINS = 64
STRETCHES = 16  # of the text, for the interval of a change


def losses(reader: Reader, ids: Sequence[int]) -> Iterator[float]:
    """Of each token but the first."""
    reader = reader.fork()
    step = chunk_tokens(reader.model.device.type) if reader.continues else len(ids)
    with progress("Perplexity", "token", total=len(ids) - 1, leave=False) as bar:
        for first in range(0, len(ids) - 1, step):
            piece = list(ids[first : first + step + 1])
            yield from _losses(reader.read(piece[:-1], len(piece) - 1), piece[1:])
            bar.update(len(piece) - 1)


def _losses(logits: torch.Tensor, targets: list[int]) -> list[float]:
    ids = torch.tensor(targets, device=logits.device)
    parts = zip(logits.split(ROWS_AT_ONCE), ids.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([F.cross_entropy(rows.float(), ids, reduction="none") for rows, ids in parts]).tolist()


def piece_size(tokenizer: Any, length: int) -> int:
    """The tokens of text that give `length` predictions."""
    return length + 1 - len(Frame.plain(tokenizer).opening)


def perplexity(
    reader: Reader, tokenizer: Any, text: list[int], length: int, skip: int, segments: int
) -> dict[str, Any]:
    """Over up to `segments` consecutive pieces of `length` tokens, leaving out the first `skip` predictions of each."""
    opening = Frame.plain(tokenizer).opening
    size = min(piece_size(tokenizer, length), len(text))
    pieces = (opening + text[first : first + size] for first in range(0, len(text) - size + 1, size)[:segments])
    values = [loss for ids in pieces for loss in list(losses(reader, ids))[skip:]]
    return {
        "value": math.exp(sum(values) / len(values)),
        "tokens": len(values),
        "length": size + len(opening) - 1,
        "stretches": [round(float(part.mean()), 5) for part in np.array_split(values, min(STRETCHES, len(values)))],
    }


def by_position(reader: Reader, tokenizer: Any, text: list[int], limit: int | None) -> list[dict[str, float]]:
    """The perplexity of each stretch of one text, with the stretch's end. The model reads at most `limit` tokens."""
    ids = Frame.plain(tokenizer).opening + text
    width = max(len(ids) // BINS, min(256, len(ids) // 4), 1)
    ids = ids[: limit and limit + 1]
    points: list[dict[str, float]] = []
    total, count = 0.0, 0
    for position, loss in enumerate(losses(reader, ids), 1):
        total, count = total + loss, count + 1
        if count == width or (position == len(ids) - 1 and (count >= width // 2 or not points)):
            points.append({"position": position, "perplexity": round(math.exp(total / count), 4)})
            total, count = 0.0, 0
    return points
