"""The `Attention` modules that hold the heads of one rule: vLLM's own back end for full heads, and ours for windows."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVCacheLayout, get_kv_quant_mode

from ..kernels.rounding import rounded
from ..spec.paging import FULL_BLOCKS, WINDOW_BLOCKS, Demand
from ..spec.pattern import Rule
from . import cpu
from .backend import WindowBackend
from .flash import FlashWindow
from .manager import SinkWindowManager
from .portable import PortableWindow
from .scheduler import tokens_in_flight
from .window import WindowKernel


class Slot(Attention):
    """Its pages may have room for more heads than it uses, as another rank's slot of this name needs that."""

    def __init__(self, *arguments: Any, cache: Any, rounds_to: str | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.cache, self.rounds_to = cache, rounds_to

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return self.cache

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache[:, : self.num_kv_heads])

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.rounds_to:
            key, value = (rounded(x.unflatten(1, (self.num_kv_heads, -1)), self.rounds_to) for x in (key, value))
        return super().forward(query, key, value)


class SlotMaker:
    """For one rule. `stock` is the model's own attention modules, by layer."""

    def __init__(self, rule: Rule, stock: Sequence[Any], vllm_config: Any) -> None:
        self.rule, self.stock, self.vllm_config = rule, stock, vllm_config
        model, cache = vllm_config.model_config, vllm_config.cache_config
        self.kernel: type[WindowKernel] = FlashWindow if FlashWindow.applies(model) else PortableWindow
        if rule.window is None:
            self.backend, cache_dtype = _with_shared_blocks(stock[0].attn_backend), cache.cache_dtype
            self.manager = FullAttentionManager.config()
        else:
            self.backend, cache_dtype = WindowBackend, cache.sliding_window_cache_dtype or cache.cache_dtype
            if cache.kv_cache_dtype_skip_layers or not self.kernel.takes(cache_dtype, model):
                cache_dtype = "auto"
            sizes = {"sliding_window": rule.window, "sinks": rule.sinks, "in_flight": tokens_in_flight(vllm_config)}
            self.manager = SinkWindowManager.config(**sizes)
        self.cache_config = copy.copy(cache)
        vars(self.cache_config).update(
            cache_dtype=cache_dtype, sliding_window=None, sliding_window_cache_dtype=None, kv_cache_dtype_skip_layers=[]
        )
        is_plain = self.kernel is PortableWindow and cache_dtype == "auto" and stock[0].head_size % cpu.MULTIPLE == 0
        self.may_use_cpu_kernel = bool(rule.window) and is_plain and current_platform.is_cpu()

    def demand(self, heads: list[int]) -> Demand:
        """Of slots with room for these numbers of heads."""
        cache, allowed = self.vllm_config.cache_config, self.backend.get_supported_kernel_block_sizes()
        blocks = [
            size
            for size in (WINDOW_BLOCKS if self.rule.window else FULL_BLOCKS)
            if any(size % x.base == 0 if isinstance(x, MultipleOf) else size == x for x in allowed)
        ]
        head = self.backend.customize_spec(self._spec(1, 1)).page_size_bytes
        blocks = blocks if blocks and not cache.user_specified_block_size else [cache.block_size]
        return Demand(self.rule, [head * n for n in heads], blocks, cpu.MULTIPLE if self.may_use_cpu_kernel else 1)

    def _spec(self, block: int, heads: int) -> Any:
        name = self.cache_config.cache_dtype
        return AttentionSpec(
            block_size=block,
            num_kv_heads=heads,
            head_size=self.stock[0].head_size,
            dtype=kv_cache_dtype_str_to_dtype(name, self.vllm_config.model_config),
            kv_quant_mode=get_kv_quant_mode(name),
        )

    def for_group(self, block: int) -> Callable[[str, int, int, int], Slot]:
        """Makes a group's slots, from a name, the heads that it has room for, those that it uses, and their layer."""
        served = self.vllm_config.model_config.hf_swa
        kind = cpu.CpuWindow if self.may_use_cpu_kernel and block % cpu.MULTIPLE == 0 else self.kernel
        kernel = kind(self.rule, block, self.vllm_config) if self.rule.window else None
        is_packed = get_kv_quant_mode(self.cache_config.cache_dtype).is_per_token_head

        def make(name: str, room: int, heads: int, layer: int) -> Slot:
            old, spec = self.stock[layer], served.layers[layer]
            return Slot(
                heads * old.num_heads // old.num_kv_heads,
                old.head_size,
                old.impl.scale,
                heads,
                cache_config=self.cache_config,
                logits_soft_cap=spec.softcap,
                per_layer_sliding_window=self.rule.window,
                prefix=name,
                attn_backend=self.backend,
                cache=KVCacheLayerConfig(self.manager, self._spec(block, room)),
                rounds_to=None if is_packed else self.rule.kv_dtype,
                **{"kernel": kernel, "rotary": spec.rotary} if kernel else {},
            )

        return make


@functools.cache
def _with_shared_blocks(stock: Any) -> Any:
    class Builder(stock.get_builder_cls()):  # type: ignore[misc]
        def __init__(self, spec: Any, names: list[str], vllm_config: Any, *arguments: Any, **options: Any) -> None:
            used = vllm_config.compilation_config.static_forward_context[names[0]].num_kv_heads
            super().__init__(replace(spec, num_kv_heads=used), names, vllm_config, *arguments, **options)

    class Backend(stock):
        @classmethod
        def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
            return (KVCacheLayout.BLHNC,)  # a block's layers lie together, so they may differ in size

        @staticmethod
        def get_builder_cls() -> type:
            return Builder

    return Backend
