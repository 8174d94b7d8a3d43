"""The entry point, which vLLM calls in each of its processes. Only a patched checkpoint is treated differently."""

import copy
from typing import Any

import vllm
from vllm.transformers_utils import config as configs

from ..errors import UnsupportedError
from ..hf.files import MODEL_TYPE
from ..hf.lazy import import_after
from ..spec.serving import ARCHITECTURES
from .names import KEY, PREFIX

SUPPORTED = "0.36"
TRANSFORMERS, TRANSFORMERS_MOE = "TransformersForCausalLM", "TransformersMoEForCausalLM"
WITH_EXPERTS = {"MixtralForCausalLM", "Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM"}


def register() -> None:
    parsers = configs._CONFIG_FORMAT_TO_CONFIG_PARSER  # the public way to replace one warns at every start
    if not issubclass(parsers["hf"], ReadsPatterns):
        parsers["hf"] = type(parsers["hf"].__name__, (ReadsPatterns, parsers["hf"]), {})
    if _is_supported():
        _register_architectures()
        import_after("vllm.lora.worker_manager", f"{__package__}.adapters")


def _is_supported() -> bool:
    return vllm.__version__.startswith(f"{SUPPORTED}.")


def _register_architectures() -> None:
    from vllm.model_executor.models import config, registry

    from .checks import ConfigHook

    models = registry.ModelRegistry
    for name in (*ARCHITECTURES.values(), TRANSFORMERS, TRANSFORMERS_MOE):
        generic = TRANSFORMERS_MOE if name in (*WITH_EXPERTS, TRANSFORMERS_MOE) else TRANSFORMERS
        stock = name if name in models.get_supported_archs() else generic
        models.register_model(PREFIX + name, f"{__package__}.models:{stock}")
        config.register_model_config(PREFIX + name, ConfigHook)
        # What `--model-impl transformers` takes, which would otherwise be the stock class.
        registry._TRANSFORMERS_SUPPORTED_MODELS[PREFIX + name] = ("transformers", PREFIX + generic)


class ReadsPatterns:
    """Mixed into vLLM's parser of `config.json`. A patched config becomes a stock one with an architecture of ours."""

    def parse(self, *arguments: Any, **options: Any) -> tuple[dict[str, Any], Any]:
        data, config = super().parse(*arguments, **options)  # type: ignore[misc]
        if data.get("model_type") != MODEL_TYPE:
            return data, config
        if not _is_supported():
            raise UnsupportedError(
                f"hf_swa serves its checkpoints in vLLM {SUPPORTED}, and this is {vllm.__version__}; "
                f"run `pip install 'vllm=={SUPPORTED}.*'`"
            )
        pattern, config = config.hf_swa, config.without_pattern()
        if config.architectures != [ARCHITECTURES.get(config.model_type)]:
            raise UnsupportedError(
                f"hf_swa does not serve {(config.architectures or [config.model_type])[0]} in vLLM. "
                f"It serves {', '.join(ARCHITECTURES.values())}"
            )
        stored = {"pattern": pattern, "sliding_window": getattr(config, "sliding_window", None)}
        config.update({KEY: stored, "architectures": [PREFIX + config.architectures[0]]})
        if _overridden(config, options.get("hf_overrides")) != config.architectures:
            raise UnsupportedError("--hf-overrides names another architecture, which would ignore the hf_swa pattern")
        return data, config


def _overridden(config: Any, overrides: Any) -> list[str]:
    if callable(overrides):
        return overrides(copy.deepcopy(config)).architectures
    return (overrides or {}).get("architectures", config.architectures)
