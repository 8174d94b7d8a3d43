"""Windowed heads on an NVIDIA GPU: vLLM's FlashAttention on the window, again on the sinks, and vLLM's merge.

All that a step's kernels read lies in buffers that never move, so a CUDA graph of a decode step can be replayed.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from ..kernels.base import rotated
from ..models.rotary import Rotation
from ..spec.layers import RotarySpec
from ..spec.paging import blocks_held
from .window import FP8, WindowKernel, on_device, to_fp8


class Sinks(NamedTuple):
    sequences: dict[str, Any]  # arguments of the kernel
    unseen: Tensor  # [tokens]: no sink has left this one's window
    turns: dict[RotarySpec | None, Rotation]


class Plan(NamedTuple):
    tokens: int
    slot_mapping: Tensor
    band: dict[str, Any]  # arguments of the kernel
    sinks: Sinks | None
    splits: int  # the most pieces that the kernel may cut a row's keys into, or 0 for any


class FlashWindow(WindowKernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.buffers: dict[Any, Tensor] = {}
        model, scheduler, graphs = (
            self.config.model_config,
            self.config.scheduler_config,
            self.config.compilation_config,
        )
        self.most_rows = max(scheduler.max_num_batched_tokens, scheduler.max_num_seqs) + 1
        self.most_requests = max(scheduler.max_num_seqs, graphs.max_cudagraph_capture_size or 0)
        self.columns = blocks_held(
            self.rule._replace(sinks=0), self.block, model.max_model_len, scheduler.max_num_batched_tokens
        )
        self.versions = {
            is_fp8: fa_utils.get_flash_attn_version(
                head_size=model.get_head_size(),
                requires_softcap=any(layer.softcap for layer in model.hf_swa.layers),
                fp8_kv_cache=is_fp8,
            )
            for is_fp8 in (False, True)
        }

    @staticmethod
    def applies(model_config: Any) -> bool:
        width = model_config.get_head_size()
        is_able = current_platform.is_cuda() and current_platform.has_device_capability(80)
        return is_able and model_config.dtype in (torch.float16, torch.bfloat16) and width <= 256 and width % 8 == 0

    @classmethod
    def takes(cls, cache_dtype: str, model_config: Any) -> bool:
        """With FP8 keys, the kernel gives bfloat16."""
        width, is_e4m3 = model_config.get_head_size(), FP8.get(cache_dtype) == torch.float8_e4m3fn
        if not is_e4m3 or model_config.dtype != torch.bfloat16:
            return False
        return fa_utils.flash_attn_supports_kv_cache_dtype(cache_dtype, head_size=width, head_size_v=width)

    def _kept(self, name: Any, values: Tensor, rows: int | None = None) -> Tensor:
        if name not in self.buffers:
            self.buffers[name] = values.new_zeros(rows or self.most_rows, *values.shape[1:])
        return self.buffers[name][: len(values)].copy_(values)

    def plan(self, batch: Any, starts: np.ndarray, lengths: np.ndarray) -> Plan:
        """The window's table begins at the window. Earlier entries name blocks that may be another request's now."""
        table, firsts = batch.block_table_tensor[: len(lengths)], lengths - np.diff(starts)
        skipped = (firsts - self.window + 1).clip(0) // self.block
        skipped, used = on_device(np.stack([skipped, lengths - skipped * self.block]), table.device)
        columns = (skipped[:, None] + torch.arange(self.columns, device=table.device)).clamp_(max=table.shape[1] - 1)
        band = {
            "cu_seqlens_q": batch.query_start_loc,
            "max_seqlen_q": batch.max_query_len,
            "seqused_k": self._kept("band", used.int()),
            "max_seqlen_k": min(self.window + batch.max_query_len + self.block - 2, self.columns * self.block),
            "block_table": self._kept("band table", table.gather(1, columns), self.most_requests),
            "causal": True,
            "window_size": [self.window - 1, 0],
        }
        graphs, tokens = self.config.compilation_config, batch.num_actual_tokens
        is_replayed = graphs.cudagraph_mode.has_full_cudagraphs() and tokens <= graphs.max_cudagraph_capture_size
        splits = self.config.attention_config.flash_attn_max_num_splits_for_cuda_graph * is_replayed
        sinks = self._plan_sinks(batch, starts, lengths) if self.sinks else None
        return Plan(tokens, batch.slot_mapping, band, sinks, splits)

    def _plan_sinks(self, batch: Any, starts: np.ndarray, lengths: np.ndarray) -> Sinks:
        """Each run of a request's queries that sees the same sinks is a sequence. In decoding, that is each request."""
        table, real = batch.block_table_tensor, starts[-1]
        positions = np.zeros(batch.num_actual_tokens + 1, np.int64)
        positions[:real] = np.arange(real) + np.repeat(lengths - starts[1:], np.diff(starts))
        seen = (positions - self.window + 1).clip(0, self.sinks)
        edges = np.sort(np.r_[starts, np.setdiff1d(np.diff(seen[:real]).nonzero()[0] + 1, starts)])
        requests = (np.searchsorted(starts, edges, "right") - 1).clip(max=len(lengths) - 1)
        # A run that sees none is given one, whose share is then dropped, as kernels differ on a row without keys.
        edges_, used, rows = on_device(np.stack([edges, seen[edges].clip(1), requests]).astype(np.int32), table.device)
        sequences = {
            "cu_seqlens_q": self._kept("edges", edges_),
            "max_seqlen_q": batch.max_query_len,
            "seqused_k": self._kept("sinks", used[:-1]),
            "max_seqlen_k": self.sinks,
            "block_table": self._kept("sink table", table[rows[:-1], : self.sink_blocks]),
            "causal": False,
        }
        at = on_device(positions[:-1], table.device)
        turns = {
            name: turn._replace(cos=self._kept((name, 0), turn.cos), sin=self._kept((name, 1), turn.sin))
            for name, turn in self.turns(at[:, None]).items()
        }
        return Sinks(sequences, self._kept("unseen", at < self.window), turns)

    def attend(self, plan: Plan, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
        impl, q, out = layer.impl, q[: plan.tokens], out[: plan.tokens]
        pages, fp8 = cache.transpose(1, 2).split(impl.head_size, -1), FP8.get(impl.kv_cache_dtype)
        scales = layer._k_scale, layer._v_scale
        fa_utils.reshape_and_cache_flash(k, v, *pages, plan.slot_mapping, impl.kv_cache_dtype, *scales)
        keys, values = (canonicalize_singleton_dim_strides(x.view(fp8) if fp8 else x) for x in pages)
        version = self.versions[bool(fp8)]

        def flash(queries: Tensor, result: Tensor, sequences: dict[str, Any], splits: int) -> Tensor:
            return fa_utils.flash_attn_varlen_func(
                q=canonicalize_singleton_dim_strides(to_fp8(queries, fp8) if fp8 else queries),
                k=keys,
                v=values,
                out=result,
                softmax_scale=impl.scale,
                softcap=impl.softmax.softcap or 0.0,
                return_softmax_lse=True,
                fa_version=version,
                num_splits=splits * (version == 3),
                **sequences,
            )[1]

        if plan.sinks is None:
            flash(q, out, plan.band, plan.splits)
            return
        near, far = out.new_empty(2, *out.shape)
        near_lse = flash(q, near, plan.band, plan.splits)
        far_lse = flash(rotated(q, plan.sinks.turns.get(impl.rotary)), far, plan.sinks.sequences, 1)
        far_lse = far_lse.masked_fill(plan.sinks.unseen, -torch.inf)
        merge_attn_states(out, far, far_lse.contiguous(), near, near_lse.contiguous())
