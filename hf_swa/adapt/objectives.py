"""What training minimises. An objective stands in for the model's `forward`, so it runs inside DDP and FSDP."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from .losses import Head, cross_entropy, divergence
from .passes import unpatched_plan

TEXT_WEIGHT = 2.0  # of ordinary tokens, against the retrieved


@contextlib.contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    """PEFT's own switch also flips `requires_grad`, which must not happen in the midst of a sharded forward pass."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def self_distillation(
    head: Head, model: Any, _: Any, /, input_ids: Tensor, position_ids: Tensor, scored: Tensor, retrieved: Tensor
) -> dict[str, Tensor]:
    """Match the teacher: the same weights with the adapter and the patch off. Retrieved tokens count separately."""
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False}
    with torch.no_grad(), _adapter_off(model):
        teacher = model.base_model(**inputs, swa_plan=unpatched_plan(model, position_ids))[0]
    student = model.base_model(**inputs)[0]
    answers, text = (divergence(head, student[rows], teacher[rows]) for rows in (retrieved, scored))
    return {"loss": answers + TEXT_WEIGHT * text}


def next_token(
    head: Head, model: Any, _: Any, /, input_ids: Tensor, position_ids: Tensor, scored: Tensor, retrieved: Tensor
) -> dict[str, Tensor]:
    hidden = model.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False)[0]
    return {"loss": cross_entropy(head, hidden[scored], input_ids.roll(-1, 1)[scored])}
