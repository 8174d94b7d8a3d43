"""The rule for any architecture, from the stock model's own code. It imports nothing from hf_swa, and knows no rotary.

The text runs as two rows. The second has the positions from which each token sees the sinks, and gives the queries for
those. Both rows get the same output from attention, so they differ in nothing else.
"""

import sys

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


def _attention(module, q, k, v, attention_mask, rule=None, **options):
    window, sinks, full_heads, rounding, owners = rule
    owner = owners.setdefault(k.data_ptr(), (module.layer_idx, k))[0]  # holding k keeps its address its own
    i = torch.arange(q.shape[2])[:, None]
    j, own = i.T, attention_mask[:1] == 0
    is_narrow = own[0, 0, -1].sum() <= window
    is_full = torch.tensor([bool(is_narrow) or head in full_heads.get(owner, ()) for head in range(k.shape[1])])
    if rounding and not is_narrow:
        k, v = (torch.where(is_full[:, None, None], rounding(x[:1]).to(x.dtype), x[:1]) for x in (k, v))
    is_moved = ~is_full[:, None, None] & (i < sinks)
    shown = torch.where(is_full[:, None, None], own, (j <= i) & ((i - j < window) | (j < sinks)))
    mask = torch.where(shown, 0.0, -1e30).repeat_interleave(q.shape[1] // k.shape[1], 1)
    options["scaling"] = options.get("scaling") or q.shape[-1] ** -0.5
    q, k = torch.cat([q[:1], q[1:]], -1), torch.cat([k[:1] * ~is_moved, k[:1] * is_moved], -1)
    output = sys.modules[type(module).__module__].eager_attention_forward(module, q, k, v[:1], mask, **options)[0]
    return output.repeat(2, 1, 1, 1), None


AttentionInterface.register("stock_reference", _attention)
AttentionMaskInterface.register("stock_reference", eager_mask)


def reference_logits(model, ids, window, sinks=0, full_heads=None, rounding=None):
    """Of one text, for an unpatched model."""
    config, positions = model.config.get_text_config(), torch.arange(len(ids))
    before, config._attn_implementation = config._attn_implementation, "stock_reference"
    rotates = any("inv_freq" in name for name, _ in model.named_buffers())
    positions = torch.stack([positions, positions.clamp(max=window + sinks - 1) if rotates else positions])
    ids, rule = ids.repeat(2, 1), (window, sinks, full_heads or {}, rounding, {})
    out = model(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False, rule=rule)
    config._attn_implementation = before
    return out.logits[0]
