"""The GPU kernel's Python on a CPU. vLLM's own FlashAttention wrapper runs, over stand-ins for what it calls."""

import ast
import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm.v1.attention.backends import fa_utils

from hf_swa.vllm.flash import FlashWindow


def paged_attention(q, k, v, out, starts, used, table, most_q, most_k, scale, causal, left, softcap):
    assert starts.dtype == used.dtype == table.dtype == torch.int32
    assert starts.is_contiguous() and used.is_contiguous() and table.stride(1) == 1
    assert len(table) == len(used) == len(starts) - 1 and k.shape[1] % 16 == 0
    assert q.dtype == k.dtype == v.dtype and out.shape == q.shape
    lse, repeats = torch.full((q.shape[1], len(q)), torch.nan), q.shape[1] // k.shape[2]
    for first, stop, count, row in zip(starts[:-1].tolist(), starts[1:].tolist(), used.tolist(), table, strict=True):
        if first == stop:
            continue
        assert stop - first <= most_q and 0 < count <= min(most_k, len(row) * k.shape[1])
        blocks = row[: -(-count // k.shape[1])].long()
        keys, values = (x[blocks].float().flatten(0, 1)[:count].repeat_interleave(repeats, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[first:stop].float(), keys) * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        behind = torch.arange(count - (stop - first), count)[:, None] - torch.arange(count)
        scores.masked_fill_(((behind < 0) & causal) | ((behind > left) & (left >= 0)), -torch.inf)
        out[first:stop], lse[:, first:stop] = (
            torch.einsum("hqk,khd->qhd", scores.softmax(-1), values),
            scores.logsumexp(-1),
        )
    return out, lse


def second(q, k, v, out, starts, _, used, __, table, ___, most_q, most_k, ____, scale, _____, causal, left, *rest):
    return paged_attention(q, k, v, out, starts, used, table, most_q, most_k, scale, causal, left, rest[1])


def third(*x):
    return *paged_attention(*x[:3], x[6], x[7], x[11], x[14], x[12], x[13], x[23], x[24], x[25], x[27]), None, None


def wrapper():
    """Its module cannot be imported without CUDA."""
    source = Path(vllm.__file__).with_name("vllm_flash_attn") / "flash_attn_interface.py"
    wanted = ("flash_attn_varlen_func", "maybe_contiguous")
    functions = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") in wanted]
    ops = SimpleNamespace(_vllm_fa2_C=SimpleNamespace(varlen_fwd=second), _vllm_fa3_C=SimpleNamespace(fwd=third))
    names = {"torch": SimpleNamespace(**vars(torch) | {"ops": ops}), "DEFAULT_FA_VERSION": 2}
    exec(compile(ast.Module(functions, []), source, "exec"), names)
    return names[wanted[0]]


def write(key, value, keys, values, slots, dtype, key_scale, value_scale):
    real = (slots >= 0).nonzero()[:, 0]
    for new, pages in (key, keys), (value, values):
        new = new[real] if dtype == "auto" else new[real].to(torch.float8_e4m3fn).view(torch.uint8)
        pages[slots[real] // pages.shape[1], slots[real] % pages.shape[1]] = new


def as_if_replayed(plan):
    """A CUDA graph of a decode step keeps the tensors and numbers of the step that it recorded."""
    recorded = {}

    def replayed(self, batch, starts, lengths):
        fresh = plan(self, batch, starts, lengths)
        return recorded.setdefault((self, len(lengths)), fresh) if batch.max_query_len == 1 else fresh

    return replayed


@contextlib.contextmanager
def flash_on_the_cpu(version):
    functions = {"flash_attn_varlen_func": wrapper(), "reshape_and_cache_flash": write}
    functions["get_flash_attn_version"] = lambda **_: version
    functions["flash_attn_supports_kv_cache_dtype"] = lambda *_, **__: version == 3
    with (
        mock.patch.multiple(fa_utils, create=True, **functions),
        mock.patch.multiple(FlashWindow, applies=lambda _: True, plan=as_if_replayed(FlashWindow.plan)),
    ):
        yield
