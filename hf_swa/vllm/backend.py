"""The classes by which vLLM calls a window's kernel."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from ..kernels.base import Softmax
from ..spec.layers import RotarySpec
from .flash import FlashWindow
from .window import WindowKernel


class WindowBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.kernel = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.kernel

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        is_flash = FlashWindow.applies(vllm_config.model_config)
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if is_flash else AttentionCGSupport.NEVER

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return self.kernel.plan_once(common_attn_metadata)


class WindowImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *_: Any,
        kernel: WindowKernel,
        rotary: RotarySpec | None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, scale
        self.kv_cache_dtype, self.kernel, self.rotary = kv_cache_dtype, kernel, rotary
        self.softmax = Softmax(scale, logits_soft_cap)

    def forward(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Any, output: Tensor, **_: Any
    ) -> Tensor:
        if plan is None:  # vLLM is measuring the memory
            return output.zero_()
        self.kernel.attend(plan, layer, q, k, v, cache, output)
        return output


class WindowBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return WindowImpl

    @staticmethod
    def get_builder_cls() -> type:
        return WindowBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.BLHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
