"""The attention function that Transformers calls in each layer of a patched model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import UnsupportedError
from .plan import Plan

IMPLEMENTATION = "hf_swa"


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    swa_plan: Plan | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if swa_plan is None:
        raise UnsupportedError(
            "this model has an hf_swa config, but the call did not pass through the patch. Load it with "
            "hf_swa.load(path), or call hf_swa.patch(model, ...) again if something replaced its forward. If it is a "
            "trainer's reference model, pass a patched ref_model, or save the patched model and give the trainer "
            "its path"
        )
    if position_bias is not None:
        raise UnsupportedError("hf_swa does not compute attention with a position bias (ALiBi)")
    attend = _attend_eagerly if torch.compiler.is_compiling() and not swa_plan.is_traced else _attend
    return attend(swa_plan, module, query, key, value, dropout, scaling, softcap, s_aux), None


def _attend(
    plan: Plan,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    s_aux: Tensor | None,
) -> Tensor:
    layer: Any = module.layer_idx
    if softcap != plan.model.specs[layer].softcap:
        raise UnsupportedError("this layer's soft-capping is not the one in the model's config")
    width, value_width, device = query.shape[3], value.shape[3], "cpu" if query.is_cpu else query.device.type
    options = width**-0.5 if scaling is None else scaling, dropout, s_aux
    if value_width != width:  # the kernels and the cache take keys and values of one width
        value = F.pad(value, (0, width - value_width))
    if torch.is_autocast_enabled(device):
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
        with torch.autocast(device, enabled=False):
            out = plan.attend(layer, query, key, value, *options)
    else:
        out = plan.attend(layer, query, key, value, *options)
    return out if value_width == width else out[..., :value_width].contiguous()


# Where only the layers are compiled, following the plan into each would give each a graph of its own.
_attend_eagerly = torch.compiler.disable(_attend)
# No mask function is registered under this name, so Transformers builds no mask.
AttentionInterface.register(IMPLEMENTATION, attention)
