"""Running one patched model under other rules than its own: as its own teacher, or with gates."""

from typing import Any

import torch
from torch import Tensor

from ..attachment import attachment_of
from ..attention.plan import SpanPlan
from ..families import kv_heads, native_windows, transformers_models
from ..layout import Ledger
from ..pattern import Layers, own_layers


class _Gated:
    """Each KV head's output is `gate * full + (1 - gate) * windowed`."""

    def __init__(self, full: SpanPlan, windowed: SpanPlan, gates: Tensor) -> None:
        self.full, self.windowed, self.gates = full, windowed, gates
        self.setting = full.setting

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        full, windowed = (plan.attend(layer, q, k, v, scale, dropout) for plan in (self.full, self.windowed))
        gates = self.gates[layer].to(full.device).repeat_interleave(q.shape[1] // k.shape[1])[:, None]
        return torch.lerp(windowed.to(gates.dtype), full.to(gates.dtype), gates).to(full.dtype)


def _plan(base: Any, position_ids: Tensor, layers: Layers | None) -> SpanPlan:
    attachment = attachment_of(base)
    assert attachment is not None
    positions = position_ids.cpu().numpy()
    spans, ledger = Ledger().for_batch(len(positions)).advance(positions >= 0, positions, attachment.pattern.sinks)
    return SpanPlan(attachment.setting(base, layers), None, ledger, spans)


def unpatched_plan(model: Any, position_ids: Tensor) -> SpanPlan:
    """Pass as `swa_plan=` to compute what the model would without its patch."""
    base = transformers_models(model)[-1]
    return _plan(base, position_ids, own_layers(native_windows(base.config), kv_heads(base.config)))


def gated_plan(model: Any, position_ids: Tensor, gates: Tensor) -> _Gated:
    """Pass as `swa_plan=` to blend the unpatched and the patched attention by `gates`, [layers, KV heads]."""
    return _Gated(unpatched_plan(model, position_ids), _plan(transformers_models(model)[-1], position_ids, None), gates)
