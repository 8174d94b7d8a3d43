"""All measurements of one model."""

from typing import Any

import torch
from tqdm.auto import tqdm

from ..attachment import CACHE
from ..cache import WindowCache
from .needle import Haystack, ask
from .perplexity import perplexity

SEGMENTS = 4


def measure(
    model: Any, tokenizer: Any, grid: dict[int, list[Haystack]], text: list[int], unaffected: int, label: str
) -> dict[str, Any]:
    """`unaffected` is window + sinks: the tokens on which the patch changes nothing."""
    results: dict[str, Any] = {"needle": [], "control": []}
    work = [("needle", length, stack.ids, stack) for length, stacks in grid.items() for stack in stacks]
    work += [("control", length, stack.control, stack) for _, length, _, stack in work if stack.control]
    with tqdm(total=sum(item[1] for item in work), desc=f"Needle grid, {label}", unit="token") as bar:
        for kind, length, ids, stack in work:
            results[kind] += [{"length": length, **record} for record in ask(model, ids, stack.questions)]
            bar.update(length)
    results["perplexity"] = perplexity(model, tokenizer, text, max(grid), unaffected, SEGMENTS)
    results["kv_bytes"] = _kv_bytes(model, max(grid))
    return results


@torch.no_grad()
def _kv_bytes(model: Any, length: int) -> int:
    """What the model's real cache holds after `length` tokens."""
    ids = torch.arange(length, device=model.device)[None] % model.config.vocab_size
    cache = model(ids, use_cache=True, logits_to_keep=1)[CACHE]
    if isinstance(cache, WindowCache):
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
