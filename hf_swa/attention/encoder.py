"""An encoder's attention: the window lies on both sides, and global tokens see and are seen by every token."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import Store
from ..pattern import Rule
from .backends import choose_backend
from .base import Anchors
from .plan import SpanPlan


class EncoderPlan(SpanPlan):
    def _sees_all(self, rule: Rule, tokens: int) -> bool:
        return rule.window is None or tokens <= rule.window // 2 + 1

    def _visible(self, same_document: np.ndarray) -> np.ndarray:
        return same_document

    def _span(
        self, index: int, rule: Rule, store: Store | None, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float
    ) -> Tensor:
        def full(queries: Tensor) -> Tensor:
            out = F.scaled_dot_product_attention(queries.flatten(2, 3), k, v, dropout_p=dropout, scale=scale)
            return out.unflatten(2, queries.shape[2:4])

        span = self.spans[index]
        if rule.window is None or self._sees_all(rule, span.length):
            return full(q)
        half, tokens = rule.window // 2, np.r_[: min(rule.sinks, span.length), span.pins].astype(np.int64)

        def layout() -> tuple[Tensor, Tensor]:
            hidden = np.ones(span.length + 2 * half, dtype=bool)
            hidden[half : half + span.length] = False
            hidden[half + tokens] = True  # they are seen as anchors instead
            return torch.from_numpy(tokens).to(q.device), torch.from_numpy(hidden).to(q.device)

        at, hidden = self.once(("globals", index), q, layout)
        # A window on both sides is a causal one of twice the reach, over keys that start earlier.
        keys, values = (F.pad(x, (0, 0, half, half)) for x in (k, v))
        anchors = [Anchors(k[:, :, at], v[:, :, at], None)] if len(at) else []
        backend = choose_backend(self.setting.backend, q, dropout, None, False, len(span.pins))
        out = backend.band(q, keys, values, 2 * half + 1, anchors, scale, dropout, hidden)
        return out.index_copy(3, at, full(q[:, :, :, at])) if len(at) else out
