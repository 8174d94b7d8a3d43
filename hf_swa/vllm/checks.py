"""What happens before any weight is loaded: the model is inspected, and what would not be exact is refused."""

import copy
from typing import Any, NamedTuple

from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform

from ..errors import UnsupportedError
from ..spec.layers import LayerSpec, RotarySpec
from ..spec.pattern import Layers, Pattern
from .names import KEY, SCHEDULER


class Served(NamedTuple):
    """What the workers need to know of the model. It travels to them on vLLM's `ModelConfig`, as `hf_swa`."""

    pattern: Pattern
    layers: tuple[LayerSpec, ...]
    groups: Layers
    frequencies: dict[RotarySpec, list[float]]


class ConfigHook(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        from ..models.frequencies import frequencies_of
        from ..models.inspection import model_spec

        config = copy.copy(model_config.hf_config)
        if model_config.disable_sliding_window:  # vLLM has erased it, and takes no text that would pass it
            config.sliding_window = getattr(config, KEY)["sliding_window"]
        spec, pattern = model_spec(config), Pattern.from_dict(getattr(config, KEY)["pattern"])
        if spec.rope_switch is not None and model_config.max_model_len > spec.rope_switch:
            _refuse(f"longrope past {spec.rope_switch} tokens, where vLLM's frequencies differ; lower --max-model-len")
        if spec.has_position_table and model_config.max_model_len > spec.context:
            _refuse(f"more than the {spec.context} learned positions; lower --max-model-len")
        model_config.hf_swa = Served(pattern, spec.layers, spec.resolve(pattern), frequencies_of(config, spec))

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        refuse_inexact(vllm_config)
        served, cache, scheduler = (
            vllm_config.model_config.hf_swa,
            vllm_config.cache_config,
            vllm_config.scheduler_config,
        )
        if any(rule.kv_dtype for groups in served.groups for rule, _ in groups):
            own = f"{served.pattern.kv_dtype}_per_token_head"
            if cache.cache_dtype not in ("auto", own):
                _refuse(f"--kv-cache-dtype {cache.cache_dtype}, as it has a cache format of its own, {own}")
            cache.cache_dtype = "auto" if current_platform.is_cpu() else own
        if scheduler.scheduler_cls is None and scheduler.enable_chunked_prefill:
            scheduler.scheduler_cls = SCHEDULER


def refuse_inexact(vllm_config: Any) -> None:
    model, parallel, cache = vllm_config.model_config, vllm_config.parallel_config, vllm_config.cache_config
    quantization = getattr(model.hf_config, "quantization_config", None) or {}
    features = {
        "speculative decoding": vllm_config.speculative_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "micro-batching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "KV connectors or offloading": vllm_config.kv_transfer_config or cache.kv_offloading_size,
        "--kv-cache-dtype-skip-layers with layer numbers": set(cache.kv_cache_dtype_skip_layers) - {"sliding_window"},
        "the cache scales of a quantized checkpoint (kv_cache_scheme)": quantization.get("kv_cache_scheme"),
        "pooling (--runner, --convert)": model.runner_type == "pooling",
    }
    if found := [name for name, is_used in features.items() if is_used]:
        _refuse(" or ".join(found))


def _refuse(feature: str) -> None:
    raise UnsupportedError(f"vLLM cannot serve an hf_swa checkpoint with {feature}")
