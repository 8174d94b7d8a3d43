"""Any of vLLM's model classes with the pattern applied. `models:NAME` is that for the architecture NAME."""

import functools
from typing import Any

from vllm import ModelRegistry
from vllm.v1.kv_cache_interface import KVCacheGroup

from .checks import refuse_inexact
from .names import PREFIX
from .splitting import split_attention


class Patterned:
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        refuse_inexact(vllm_config)  # as a draft model, it has not been asked yet
        config = vllm_config.model_config.hf_config
        ours = config.architectures
        config.architectures = [name.removeprefix(PREFIX) for name in ours]  # weight conversions go by this name
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        config.architectures = ours
        split_attention(self, vllm_config)

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        """A slot's name begins with that of its group."""
        groups: dict[str, dict[str, Any]] = {}
        for name, config in sorted(layer_configs.items()):
            groups.setdefault(name.rpartition(".")[0], {})[name] = config
        return list(map(KVCacheGroup.from_layers, groups.values()))


@functools.cache
def __getattr__(name: str) -> type:
    if name not in ModelRegistry.models:
        raise AttributeError(name)
    stock = ModelRegistry.models[name].load_model_cls()
    return type(stock.__name__, (Patterned, stock), {})  # vLLM knows its Transformers back end by the class's name
