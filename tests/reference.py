"""The rule, computed densely for one document at a time. It imports nothing from hf_swa.

It switches the model's rotary off, and rotates each (query, key) pair by their distance instead.
"""

import copy
import math

import torch
from transformers import AttentionInterface


def dense_attention(q, k, v, window, sinks, scale, inv_freq=None, positions=None, pins=(), softcap=None):
    """One head: q, k and v are [tokens, width], not yet rotated. No window means full attention."""
    q, k, v = q.double(), k.double(), v.double()
    i = torch.arange(len(q), device=q.device)[:, None]
    j = i.T
    positions = i[:, 0] if positions is None else positions
    distance = positions[:, None] - positions[None]
    visible = j <= i
    if window is not None:
        pinned = torch.isin(j, torch.tensor(pins, dtype=torch.long, device=q.device)) & (j >= sinks) & (i - j >= window)
        visible = visible & ((i - j < window) | (j < sinks) | pinned)
        distance = torch.where((j < sinks) & (i >= window + sinks), window + sinks - 1 - j, distance)
        distance = torch.where(pinned, window - 1 + pinned.flip(1).cumsum(1).flip(1), distance)
    rotated = 0 if inv_freq is None else 2 * len(inv_freq)
    scores = q[:, rotated:] @ k[:, rotated:].T
    if rotated:
        q, k = (torch.complex(*x[:, :rotated].chunk(2, -1)) for x in (q, k))
        scores = scores + (
            q[:, None] * k[None].conj() * torch.exp(1j * distance[..., None] * inv_freq.double())
        ).real.sum(-1)
    scores = softcap * (scores * scale / softcap).tanh() if softcap else scores * scale
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


def round_trip(x, kv_dtype):
    """vLLM's per-token formats, over the last dimension. Sums are in float64, and the rest in its float32."""
    if kv_dtype == "int4":
        block = math.gcd(x.shape[-1], 2**20)
        signs = 2 * torch.bernoulli(torch.full((block,), 0.5), generator=torch.Generator().manual_seed(2654435769)) - 1
        turn = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
        turn = torch.kron(torch.eye(x.shape[-1] // block), signs[:, None] * turn).to(x.device, torch.float64)
        y = (x.double() @ turn).float()
        low, high = y.amin(-1, keepdim=True).clamp(max=0), y.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=1e-6)
        zero = (-low / scale + 0.5).floor()
        codes, (mantissa, exponent) = (y * (1 / scale) + zero + 0.5).floor().clamp(0, 15), scale.double().frexp()
        return (codes - zero) * (mantissa * 2**20).floor() * 2.0 ** (exponent.double() - 20) @ turn.T / block
    scale = (x.float().abs().amax(-1, keepdim=True) / {"int8": 127, "fp8": 448}[kv_dtype]).clamp(min=1e-6)
    y = x.float() * (1 / scale)
    step = 2.0 ** (y.frexp()[1].clamp(min=-5) - 4)  # fp8 has three bits after the leading one
    return ((y / step).round() * step if kv_dtype == "fp8" else y.sign() * (y.abs() + 0.5).floor()).double() * scale


def _turned(x, inv_freq, positions):
    count = 0 if inv_freq is None else len(inv_freq)
    if not count:
        return x
    turns = torch.exp(1j * positions[:, None] * inv_freq.double())
    pairs = torch.complex(x[:, :count].double(), x[:, count : 2 * count].double()) * turns
    return torch.cat([pairs.real, pairs.imag, x[:, 2 * count :]], 1)


def _attention(module, q, k, v, _mask, scaling=None, rule=None, softcap=None, **_):
    repeats = q.shape[1] // k.shape[1]
    heads = [
        rule(module, head // repeats, q[0, head], k[0, head // repeats], v[0, head // repeats], scaling, softcap)
        for head in range(q.shape[1])
    ]
    return torch.stack(heads, 1)[None].to(q.dtype), None


AttentionInterface.register("dense_reference", _attention)


class Reference:
    def __init__(self, model, window, sinks, full_layers=(), full_heads=None, native=None, rounding=None):
        """`native` maps a layer to the window that it has before patching. Full heads store what `rounding` gives."""
        self.model, self.rounding = copy.deepcopy(model), rounding
        self.model.set_attn_implementation("dense_reference")
        self.window, self.sinks, self.native = window, sinks, native or {}
        self.full_layers, self.full_heads = full_layers, full_heads or {}
        self.frequencies = {}
        if rotary := getattr(self.model.base_model, "rotary_emb", None):
            for name, buffer in rotary.named_buffers():
                self.frequencies[name] = buffer.clone()
            for buffer in rotary.buffers():
                buffer.zero_()

    def inv_freq(self, module):
        if not self.frequencies or not getattr(module, "use_rope", True):
            return None
        return self.frequencies["inv_freq" if "inv_freq" in self.frequencies else f"{module.layer_type}_inv_freq"]

    def logits(self, ids, positions=None, pins=()):
        positions = torch.arange(len(ids), device=ids.device) if positions is None else positions

        def rule(module, head, q, k, v, scale, softcap):
            native = self.native.get(layer := module.layer_idx)
            is_left_alone = native and native <= self.window
            own = layer in self.full_layers or head in self.full_heads.get(layer, ()) or is_left_alone
            if own and self.rounding and not is_left_alone:  # keys are rounded as the model rotated them
                q, k = (_turned(x, self.inv_freq(module), positions) for x in (q, k))
                return dense_attention(q, self.rounding(k), self.rounding(v), native, 0, scale, softcap=softcap)
            window, sinks, pinned = (native, 0, ()) if own else (self.window, self.sinks, pins)
            return dense_attention(q, k, v, window, sinks, scale, self.inv_freq(module), positions, pinned, softcap)

        return self.model(ids[None], position_ids=positions[None], use_cache=False, rule=rule).logits[0]

    def greedy(self, ids, count, pins=()):
        for _ in range(count):
            ids = torch.cat([ids, self.logits(ids, pins=pins)[-1:].argmax(-1)])
        return ids
