"""A dense CPU stand-in for PyTorch's CUDA flash operators, so that everything around them runs without a GPU.

It follows `mha_fwd`, `mha_varlen_fwd` and their backward passes in PyTorch's `flash_api.cpp`: their checks, the mask's
alignment with the last key, and the layout of the log-sum-exp. What a kernel leaves undefined is NaN here.
"""

import contextlib
from unittest import mock

import torch

from hf_swa.kernels import flash


def _check(q, k, v, cu_q, cu_k, *more):
    assert q.dtype in flash.DTYPES and all(x.dtype == q.dtype and x.stride(-1) == 1 for x in (q, k, v, *more))
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and q.shape[-2] % k.shape[-2] == 0
    assert k.shape == v.shape and k.shape[-1] == q.shape[-1] and all(x.shape == q.shape for x in more)
    # The kernels load 16 bytes at a time.
    assert all(step * x.itemsize % 16 == 0 for x in (q, k, v) for step in (x.storage_offset(), *x.stride()[:-1]))
    assert (cu_q is None) == (cu_k is None) and q.ndim == k.ndim == (4 if cu_q is None else 3)
    if cu_q is not None:
        assert cu_q.shape == cu_k.shape and all(x.dtype == torch.int32 and x.is_contiguous() for x in (cu_q, cu_k))


def _sequences(q, cu_q, cu_k, max_q, max_k, used=None):
    """Where each sequence's queries and keys are, and its log-sum-exp."""
    if cu_q is None:
        return [(row, row, row) for row in range(len(q))]
    lengths = cu_k.diff() if used is None else used
    assert lengths.shape == (len(cu_q) - 1,) and lengths.dtype == torch.int32 and lengths.is_contiguous()
    assert cu_q.diff().max() <= max_q and 0 < lengths.min() <= lengths.max() <= max_k
    bounds = zip(cu_q[:-1].tolist(), cu_q[1:].tolist(), cu_k[:-1].tolist(), lengths.tolist(), strict=True)
    return [(slice(a, b), slice(first, first + n), (slice(None), slice(a, b))) for a, b, first, n in bounds]


def _heads(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def _scores(q, k, is_causal, scale=None, window_size_left=None, window_size_right=None):
    left, right = (-1 if reach is None else reach for reach in (window_size_left, window_size_right))
    right, ahead = 0 if is_causal else right, torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    visible = ((left < 0) | (-ahead <= left)) & ((right < 0) | (ahead <= right))
    assert visible.any(1).all()  # or the kernel gives a log-sum-exp of plus infinity
    return (_heads(q, q) @ _heads(k, q).mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)


def _dropout(p, state):
    generator = torch.Generator().manual_seed(int(state.view(torch.int64)[0]) if p else 0)
    return lambda shape: (torch.rand(shape, generator=generator) >= p) / (1 - p)


def forward(q, k, v, cu_q, cu_k, max_q, max_k, p, is_causal, debug, *, seqused_k=None, **options):
    _check(q, k, v, cu_q, cu_k)
    state = torch.randint(2**40, (2,)) if p else torch.zeros(2, dtype=torch.int64)
    out, kept = torch.full_like(q, torch.nan), _dropout(p, state)
    lse = torch.full(q.transpose(-2, -3).shape[:-1], torch.nan)
    for queries, keys, at in _sequences(q, cu_q, cu_k, max_q, max_k, seqused_k):
        scores = _scores(q[queries], k[keys], is_causal, **options)
        out[queries] = (scores.softmax(-1) * kept(scores.shape) @ _heads(v[keys], q[queries])).transpose(0, 1)
        lse[at] = scores.logsumexp(-1)
    if cu_q is not None and max_q == 1:  # grouped heads are then swapped with the queries, and not swapped back
        lse.fill_(torch.nan)
    return out, lse, state.view(torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, is_causal, state, unused, **options):
    """Like the kernel, it trusts the output and the log-sum-exp that it is given."""
    _check(q, k, v, cu_q, cu_k, grad.contiguous(), out.contiguous())
    assert lse.dtype == torch.float32 and lse.is_contiguous() and lse.shape == q.transpose(-2, -3).shape[:-1]
    assert state.dtype == torch.uint64 and state.shape == (2,)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    kept, scale = _dropout(p, state), options.get("scale") or q.shape[-1] ** -0.5
    for queries, keys, at in _sequences(q, cu_q, cu_k, max_q, max_k):
        weights = (_scores(q[queries], k[keys], is_causal, **options) - lse[at][..., None]).exp()
        g, o, qs, ks, vs = (_heads(x, q[queries]) for x in (grad[queries], out[queries], q[queries], k[keys], v[keys]))
        factor = kept(weights.shape)
        dscores = weights * (g @ vs.mT * factor - (g * o).sum(-1, keepdim=True)) * scale
        dq[queries] = (dscores @ ks).transpose(0, 1)
        for target, each in ((dk, dscores.mT @ qs), (dv, (weights * factor).mT @ g)):
            target[keys] = each.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


def cudnn(q, k, v, bias, computes_lse, p=0.0, is_causal=False, debug=False, *, scale=None):
    assert bias is None and computes_lse and (q.shape[2] == k.shape[2] or not is_causal)
    out, lse, *_ = forward(*(x.transpose(1, 2) for x in (q, k, v)), None, None, 0, 0, p, is_causal, debug, scale=scale)
    return out.transpose(1, 2), lse[..., None], None, None, q.shape[2], k.shape[2], None, None, None


@contextlib.contextmanager
def on_the_cpu(also=()):
    """Calls pass through PyTorch's dispatcher, which holds them to the real signatures. `also` adds dtypes."""
    with (
        mock.patch.object(flash, "runs_on", lambda _: True),
        mock.patch.object(flash, "DTYPES", (*flash.DTYPES, *also)),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU"):
            library.impl("_flash_attention_forward", forward, "CPU")
            library.impl("_flash_attention_backward", backward, "CPU")
            library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
        yield
