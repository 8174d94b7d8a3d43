"""The wrappers around a patched model's `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.attachment import attachment_of
from ..runtime.chunks import ChunkedCall
from ..runtime.request import Request
from . import adapters


def head_forward(
    model: Any, forward: Callable[..., Any], /, *, global_attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """What needs the head: which logits are wanted, and its adapters' marks.

    Naming `global_attention_mask` keeps the Trainer from dropping that column.
    """
    if attachment_of(model.base_model) is None:
        return forward(**kwargs)
    if model.training and not torch.compiler.is_compiling():
        adapters.mark(adapters.configs_of(model), model)
    keep = kwargs.get("logits_to_keep")
    if isinstance(keep, int) and keep > 0 and kwargs.get("labels") is None:
        kwargs["swa_keep"] = keep
    if global_attention_mask is not None:
        kwargs["global_attention_mask"] = global_attention_mask
    return forward(**kwargs)


def base_forward(
    base: Any, forward: Callable[..., Any], /, *, global_attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    attachment = attachment_of(base)
    if attachment is None or "swa_plan" in kwargs:
        return forward(**kwargs)
    return ChunkedCall(Request(base, attachment, kwargs, global_attention_mask), forward).run()
