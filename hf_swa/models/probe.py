"""Running a twin on a few tokens, and recording what reaches each layer's attention.

The recording attention gives each token its own value. So whatever still passes between tokens, or depends on their
positions, is the model's doing outside attention.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

MASKED, UNMASKED = "hf_swa_probe", "hf_swa_probe_without_masks"
TOLERANCE = 2e-3


class Unsupported(Exception):  # noqa: N818
    """Its argument names the feature."""


class Seen(NamedTuple):
    """One call of the attention function. Queries, keys and values are [batch, heads, tokens, width]."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    options: dict[str, Any]


class Run(NamedTuple):
    calls: list[Seen]
    hidden: Tensor


class PassThrough(DynamicCache):
    """Keeps recurrent states alone, as a patched model's stock cache does, and claims to hold `length` tokens."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.length = 0
        self.widths: dict[int, int] = {}  # the numbers that each layer would store for a token

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.widths[layer_idx] = keys[0, :, 0].numel() + values[0, :, 0].numel()
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self.length


def _record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    if (calls := options.pop("swa_plan", None)) is None:
        raise Unsupported("layers that do not pass keyword arguments on to attention")
    if k.shape[2] != q.shape[2]:
        raise Unsupported("keys that belong to no token of the text")
    if v.shape[3] > k.shape[3]:
        raise Unsupported("values that are wider than its keys")
    calls.append(Seen(module, q, k, v, attention_mask, options))
    return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous(), None


def _mask(*, batch_size: int, q_length: int, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """It carries its rule, which a mask that the model derives from it does not."""
    mask = torch.zeros(batch_size, 1, q_length, q_length)
    vars(mask)["rule"] = mask_function
    return mask


AttentionInterface.register(MASKED, _record)
AttentionInterface.register(UNMASKED, _record)
AttentionMaskInterface.register(MASKED, _mask)


def run(
    base: Any, ids: Tensor, positions: Tensor | None, mask: Tensor | None = None, cache: Any = None, **options: Any
) -> Run:
    """With a `mask` the model builds its masks, as in stock use. Without one it builds none, as when patched."""
    base.config.get_text_config()._attn_implementation = UNMASKED if mask is None else MASKED
    calls: list[Seen] = []
    options |= {"position_ids": positions, "attention_mask": mask, "use_cache": False, "swa_plan": calls}
    if cache is not None:
        options["cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"] = cache
    return Run(calls, base(input_ids=ids, return_dict=True, **options)[0])


def same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= TOLERANCE * second.abs().max())
