"""Running one patched model under other rules than its own: as its own teacher, with gates, or watched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cache.state import BatchState
from ..models.parts import transformers_models
from ..runtime.attachment import Attachment, attachment_of
from ..runtime.spans import SpanPlan
from ..spec.layers import all_full, own_groups
from ..spec.pattern import Layers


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


class _Watched:
    """The unpatched attention, on a text that ends by repeating its own `passage`.

    For each layer, `attention` gets [KV heads]: the most that any query of the repeat gives a token of the passage,
    as a mean over those tokens. This is KVzip's score of a head (Kim et al., 2025).
    """

    def __init__(self, plan: SpanPlan, passage: slice) -> None:
        self.plan, self.passage = plan, passage
        self.model, self.is_traced = plan.model, plan.is_traced
        self.attention: dict[int, Tensor] = {}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, logits: Tensor | None
    ) -> Tensor:
        first, most = k.shape[2] - (self.passage.stop - self.passage.start), []
        for queries, keys in zip(q[0, :, first:].chunk(k.shape[1]), k[0], strict=True):
            scores = queries.float() @ keys.float().T * scale
            scores += torch.full_like(scores[0], -torch.inf).triu(first + 1)
            most.append(scores.softmax(-1)[..., self.passage].amax((0, 1))[self.model.specs[layer].sinks :])
        self.attention[layer] = torch.stack(most).sum(1).cpu() / max(len(most[0]), 1)
        return self.plan.attend(layer, q, k, v, scale, dropout, logits)


def _plan(model: Any, position_ids: Tensor, groups: Callable[[Attachment], Layers] | None = None) -> SpanPlan:
    """With `groups`, under other rules than the pattern's."""
    base = transformers_models(model)[-1]
    attachment = attachment_of(base)
    assert attachment is not None
    attention = attachment.attention(base, position_ids.max())
    if groups:
        specs = attachment.specs_for(groups(attachment))
        attention = attention._replace(specs=specs, texts=tuple(spec.to_json() for spec in specs))
    before = BatchState.empty(len(position_ids), attachment.pattern.sinks, 0, position_ids.device)
    return SpanPlan(attention, before.advance(position_ids.shape[1], None, position_ids)[0], before)


def unpatched_plan(model: Any, position_ids: Tensor) -> SpanPlan:
    """Pass as `swa_plan=` to compute what the model would without its patch, and so without rounding."""
    return _plan(model, position_ids, lambda own: own_groups(own.spec.layers))


def gated_plan(model: Any, position_ids: Tensor, gates: Sequence[Tensor]) -> _Gated:
    """Pass as `swa_plan=` to blend by `gates`, [layers, KV heads]. The full side is rounded as the pattern says."""
    full = _plan(model, position_ids, lambda own: own.spec.resolve(all_full(own.pattern, own.spec.layers)))
    return _Gated(full, _plan(model, position_ids), gates)


def watched_plan(model: Any, position_ids: Tensor, passage: slice) -> _Watched:
    """Pass as `swa_plan=`, with one row, to see which heads read `passage` when it is repeated."""
    return _Watched(unpatched_plan(model, position_ids), passage)
