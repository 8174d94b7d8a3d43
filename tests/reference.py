"""The rule, computed densely for one document at a time. It imports nothing from hf_swa.

It switches the model's rotary off, and rotates each (query, key) pair by their distance instead.
"""

import copy

import torch
from transformers import AttentionInterface


def dense_attention(q, k, v, window, sinks, scale, inv_freq=None, positions=None):
    """One head: q, k and v are [tokens, width], not yet rotated. No window means full attention."""
    q, k, v = q.double(), k.double(), v.double()
    i = torch.arange(len(q), device=q.device)[:, None]
    j = i.T
    positions = i[:, 0] if positions is None else positions
    distance = positions[:, None] - positions[None]
    visible = j <= i
    if window is not None:
        visible = visible & ((i - j < window) | (j < sinks))
        distance = torch.where((j < sinks) & (i >= window + sinks), window + sinks - 1 - j, distance)
    if inv_freq is None:
        scores = q @ k.T
    else:
        q, k = (torch.complex(*x.chunk(2, -1)) for x in (q, k))
        scores = (q[:, None] * k[None].conj() * torch.exp(1j * distance[..., None] * inv_freq.double())).real.sum(-1)
    return (scores * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def _attention(module, q, k, v, _mask, scaling=None, rule=None, **_):
    repeats = q.shape[1] // k.shape[1]
    heads = [
        rule(module.layer_idx, head // repeats, q[0, head], k[0, head // repeats], v[0, head // repeats], scaling)
        for head in range(q.shape[1])
    ]
    return torch.stack(heads, 1)[None].to(q.dtype), None


AttentionInterface.register("dense_reference", _attention)


class Reference:
    def __init__(self, model, window, sinks, full_layers=(), full_heads=None, native=None):
        """`native` maps a layer to the window that it has before patching."""
        self.model = copy.deepcopy(model)
        self.model.set_attn_implementation("dense_reference")
        self.window, self.sinks, self.native = window, sinks, native or {}
        self.full_layers, self.full_heads = full_layers, full_heads or {}
        self.inv_freq = None
        if rotary := getattr(self.model.base_model, "rotary_emb", None):
            self.inv_freq = rotary.inv_freq.clone()
            rotary.inv_freq.zero_()

    def logits(self, ids, positions=None):
        positions = torch.arange(len(ids), device=ids.device) if positions is None else positions

        def rule(layer, head, q, k, v, scale):
            native = self.native.get(layer)
            full = layer in self.full_layers or head in self.full_heads.get(layer, ())
            window, sinks = (native, 0) if full or (native and native <= self.window) else (self.window, self.sinks)
            return dense_attention(q, k, v, window, sinks, scale, self.inv_freq, positions)

        return self.model(ids[None], position_ids=positions[None], use_cache=False, rule=rule).logits[0]

    def greedy(self, ids, count):
        for _ in range(count):
            ids = torch.cat([ids, self.logits(ids)[-1:].argmax(-1)])
        return ids
