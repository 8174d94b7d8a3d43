"""Running one patched model under other rules than its own: as its own teacher, or with gates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..cache.state import BatchState
from ..models.parts import transformers_models
from ..runtime.attachment import attachment_of
from ..runtime.spans import SpanPlan
from ..spec.layers import own_groups


class _Gated:
    """Each KV head's output is `gate * full + (1 - gate) * windowed`."""

    def __init__(self, full: SpanPlan, windowed: SpanPlan, gates: Sequence[Tensor]) -> None:
        self.full, self.windowed, self.gates = full, windowed, gates
        self.model, self.is_traced = full.model, full.is_traced

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, logits: Tensor | None
    ) -> Tensor:
        full, windowed = (plan.attend(layer, q, k, v, scale, dropout, logits) for plan in (self.full, self.windowed))
        gates = self.gates[layer].to(full.device).repeat_interleave(q.shape[1] // k.shape[1])[:, None]
        return torch.lerp(windowed.to(gates.dtype), full.to(gates.dtype), gates).to(full.dtype)


def _plan(model: Any, position_ids: Tensor, is_patched: bool) -> SpanPlan:
    base = transformers_models(model)[-1]
    attachment = attachment_of(base)
    assert attachment is not None
    attention = attachment.attention(base, position_ids.max())
    if not is_patched:
        specs = attachment.specs_for(own_groups(attachment.spec.layers))
        attention = attention._replace(specs=specs, texts=tuple(spec.to_json() for spec in specs))
    before = BatchState.empty(len(position_ids), attachment.pattern.sinks, 0, position_ids.device)
    return SpanPlan(attention, before.advance(position_ids.shape[1], None, position_ids)[0], before)


def unpatched_plan(model: Any, position_ids: Tensor) -> SpanPlan:
    """Pass as `swa_plan=` to compute what the model would without its patch."""
    return _plan(model, position_ids, is_patched=False)


def gated_plan(model: Any, position_ids: Tensor, gates: Sequence[Tensor]) -> _Gated:
    """Pass as `swa_plan=` to blend the unpatched and the patched attention by `gates`, [layers, KV heads]."""
    return _Gated(unpatched_plan(model, position_ids), _plan(model, position_ids, is_patched=True), gates)
