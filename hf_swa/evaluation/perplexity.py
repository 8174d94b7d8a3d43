"""Perplexity, from a text streamed through the model's cache, so that only one step's logits exist at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm

from ..data.prompts import Frame
from ..runtime.prefill import chunk_tokens
from .reading import Reader

BINS = 64


def losses(reader: Reader, ids: Sequence[int]) -> Iterator[float]:
    """Of each token but the first."""
    reader = reader.fork()
    step = chunk_tokens(reader.model.device.type) if reader.continues else len(ids)
    with tqdm(total=len(ids) - 1, desc="Perplexity", unit="token", leave=False) as bar:
        for first in range(0, len(ids) - 1, step):
            piece = list(ids[first : first + step + 1])
            logits = reader.read(piece[:-1], len(piece) - 1).float()
            yield from F.cross_entropy(logits, torch.tensor(piece[1:], device=logits.device), reduction="none").tolist()
            bar.update(len(piece) - 1)


def perplexity(
    reader: Reader, tokenizer: Any, text: list[int], length: int, skip: int, segments: int
) -> dict[str, Any]:
    """Over up to `segments` consecutive pieces of `length` tokens, leaving out the first `skip` predictions of each."""
    opening = Frame.plain(tokenizer).opening
    size = min(length + 1 - len(opening), len(text))
    pieces = (opening + text[first : first + size] for first in range(0, len(text) - size + 1, size)[:segments])
    values = [loss for ids in pieces for loss in list(losses(reader, ids))[skip:]]
    return {"value": math.exp(sum(values) / len(values)), "tokens": len(values), "length": size + len(opening) - 1}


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
