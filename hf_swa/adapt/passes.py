"""Running one patched model under other rules than its own: as its own teacher, or with gates."""

from typing import Any

import torch
from torch import Tensor

from ..cache.state import BatchState
from ..models.families import kv_heads, native_windows, transformers_models
from ..runtime.attachment import ModelAttention, attachment_of
from ..runtime.spans import SpanPlan
from ..spec.pattern import own_layers


class _Gated:
    """Each KV head's output is `gate * full + (1 - gate) * windowed`."""

    def __init__(self, full: SpanPlan, windowed: SpanPlan, gates: Tensor) -> None:
        self.full, self.windowed, self.gates = full, windowed, gates
        self.model = full.model

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        full, windowed = (plan.attend(layer, q, k, v, scale, dropout) for plan in (self.full, self.windowed))
        gates = self.gates[layer].to(full.device).repeat_interleave(q.shape[1] // k.shape[1])[:, None]
        return torch.lerp(windowed.to(gates.dtype), full.to(gates.dtype), gates).to(full.dtype)


def _attention(base: Any) -> ModelAttention:
    attachment = attachment_of(base)
    assert attachment is not None
    return attachment.attention(base)


def _plan(attention: ModelAttention, position_ids: Tensor) -> SpanPlan:
    batch, columns = position_ids.shape
    before = BatchState.empty(batch, attention.specs[0].sinks, 0, position_ids.device)
    return SpanPlan(attention, before.advance(columns, None, position_ids)[0], before)


def unpatched_plan(model: Any, position_ids: Tensor) -> SpanPlan:
    """Pass as `swa_plan=` to compute what the model would without its patch."""
    base = transformers_models(model)[-1]
    attention, layers = _attention(base), own_layers(native_windows(base.config), kv_heads(base.config))
    specs = tuple(spec._replace(groups=groups) for spec, groups in zip(attention.specs, layers, strict=True))
    return _plan(attention._replace(specs=specs, texts=tuple(spec.to_json() for spec in specs)), position_ids)


def gated_plan(model: Any, position_ids: Tensor, gates: Tensor) -> _Gated:
    """Pass as `swa_plan=` to blend the unpatched and the patched attention by `gates`, [layers, KV heads]."""
    windowed = _plan(_attention(transformers_models(model)[-1]), position_ids)
    return _Gated(unpatched_plan(model, position_ids), windowed, gates)
