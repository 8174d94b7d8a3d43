"""What a layer's attention computes: which keys its mask shows, and how it weighs them."""

import bisect
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .probe import Seen, Unsupported, same
from .twin import noise

FAR = 2**31
_HARMLESS = ("position_ids", "cache_position", "s_aux")


class _Index(Tensor):
    """Where a mask's rule looks a token up in a table, a token past its end counts as the last one."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], tuple):
            sizes = zip(args[1], args[0].shape, strict=False)
            args = args[0], tuple(x.clamp(max=size - 1) if isinstance(x, cls) else x for x, size in sizes)
        return super().__torch_function__(function, types, args, kwargs)


@functools.lru_cache(maxsize=4)
def _reach(rule: Callable[..., Tensor]) -> tuple[int | None, bool]:
    def shows(query: Tensor, key: Tensor) -> Tensor:
        return rule(torch.tensor(0), torch.tensor(0), query.as_subclass(_Index), key.as_subclass(_Index))

    def hides(distance: int) -> bool:
        return not shows(torch.tensor(FAR), torch.tensor(FAR - distance))

    window = bisect.bisect_left(range(FAR), True, key=hides) if hides(FAR) else None
    steps = torch.cat([torch.arange(40), 2 ** torch.arange(6, 30) + 1, 2 ** torch.arange(6, 30)])
    query = torch.cat([steps, steps + (window or 0)])[:, None]
    key = torch.cat([steps.expand(len(query), -1), query - steps, query - (window or 0) + steps], 1).clamp(min=0)
    shown = shows(query, key).expand_as(key)
    if shown.all():
        return None, True
    if window == 0 or not torch.equal(shown, (key <= query) & (query - key < (window or 2 * FAR))):
        raise Unsupported("bidirectional attention" if shown[key > query].any() else "chunked attention")
    return window, False


def reach_of(call: Seen) -> tuple[int | None, bool]:
    """The layer's own window, and whether it sees both ways."""
    views: Any = call.mask, getattr(call.mask, "_base", None)
    if (rule := next((mask.rule for mask in views if hasattr(mask, "rule")), None)) is None:
        raise Unsupported("an attention mask of its own making")
    return _reach(rule)


def check_scores(call: Seen) -> None:
    """Refuse a layer whose own eager attention is more than a softmax with a scale, a cap and sink logits."""
    for name, value in call.options.items():
        if isinstance(value, Tensor) and name not in _HARMLESS:
            raise Unsupported("a position bias" if "bias" in name else f"attention with a further input ({name})")
    eager = inspect.unwrap(type(call.module).forward).__globals__.get("eager_attention_forward")
    if eager is None:
        return
    q, k, v = (noise(*x.shape, seed=seed) for seed, x in enumerate((call.q, call.k, call.v)))
    mask, options = noise(1, 1, q.shape[2], q.shape[2]), call.options
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    for size in (1, 30):  # small scores show a sink logit, and large ones a cap
        scaled = q * (size / scale / q.shape[-1] ** 0.5)
        expected = _attention(scaled * scale, k, v, mask, options.get("softcap"), options.get("s_aux"))
        if not same(eager(call.module, scaled, k, v, mask, **options)[0], expected):
            raise Unsupported("attention scores of its own form")


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float | None, sinks: Any) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT
    scores = ((scores / cap).tanh() * cap if cap else scores) + mask
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.view(-1, 1, 1))
    return ((scores - total).exp() @ v).transpose(1, 2)
