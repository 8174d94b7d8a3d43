"""Perplexity on the tokens that a window can affect."""

import math
from typing import Any

import torch
from tqdm.auto import tqdm

from ..adapt.losses import cross_entropy
from ..data.prompts import Frame


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any, text: list[int], length: int, skip: int, segments: int) -> dict[str, Any]:
    """Over up to `segments` consecutive pieces of `length` tokens, leaving out the first `skip` predictions of each."""
    opening = Frame.plain(tokenizer).opening
    size = min(length + 1 - len(opening), len(text))
    total, count = 0.0, 0
    for first in tqdm(range(0, len(text) - size + 1, size)[:segments], desc="Perplexity", leave=False):
        ids = torch.tensor(opening + text[first : first + size], device=model.device)
        hidden = model.base_model(ids[None, :-1], use_cache=False)[0][0, skip:]
        total += cross_entropy(model.get_output_embeddings(), hidden, ids[skip + 1 :]).item() * len(hidden)
        count += len(hidden)
    return {"value": math.exp(total / count), "tokens": count, "length": size + len(opening) - 1}
