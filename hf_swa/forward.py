"""The wrappers around a patched model's `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .attachment import Attachment, attachment_of
from .attention.step import StepPlan
from .call import Call
from .checkpoint import adapters


def head_forward(
    model: Any, forward: Callable[..., Any], /, *, global_attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """What needs the head: which logits are wanted, its adapters' marks, and its share of the linear layers.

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
    call, last = _prepare(base, attachment, forward, kwargs, global_attention_mask)
    return _finish(call, _replay(call, last) if call.replayer else forward(**last))


@torch.compiler.disable
def _prepare(
    base: Any, attachment: Attachment, forward: Callable[..., Any], kwargs: dict[str, Any], pins: Tensor | None
) -> Any:
    call = Call(base, attachment, forward, kwargs, pins)
    return call, call.run_to_last_chunk()


@torch.compiler.disable
def _replay(call: Call, arguments: dict[str, Any]) -> Any:
    if call.replayer and isinstance(call.plan, StepPlan) and not call.plan.most_pins:
        return call.replayer.step(call.plan, call.forward, arguments)
    return call.forward(**arguments)


@torch.compiler.disable
def _finish(call: Call, output: Any) -> Any:
    return call.finish(output)
