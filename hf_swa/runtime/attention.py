"""The attention function that Transformers calls in each layer of a patched model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import UnsupportedError
from .plan import Plan

IMPLEMENTATION = "hf_swa"
_REFUSED = {"s_aux": "learned sink logits", "position_bias": "a position bias (ALiBi)"}


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    swa_plan: Plan | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if swa_plan is None:
        raise UnsupportedError(
            "this model has an hf_swa config, but the call did not pass through the patch. Load it with "
            "hf_swa.load(path), or call hf_swa.patch(model, ...) again if something replaced its forward. If it is a "
            "trainer's reference model, pass a patched ref_model, or save the patched model and give the trainer "
            "its path"
        )
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise UnsupportedError(f"hf_swa does not compute attention with {feature}")
    layer: Any = module.layer_idx
    if kwargs.get("softcap") != swa_plan.model.specs[layer].softcap:
        raise UnsupportedError("this layer's soft-capping is not the one in the model's config")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    device = query.device.type
    if not torch.is_autocast_enabled(device):
        return swa_plan.attend(layer, query, key, value, scale, dropout), None
    query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    with torch.autocast(device, enabled=False):
        return swa_plan.attend(layer, query, key, value, scale, dropout), None


# No mask function is registered under this name, so Transformers builds no mask.
AttentionInterface.register(IMPLEMENTATION, attention)
