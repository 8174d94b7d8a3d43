"""A checkpoint's configs as they may be published: the fields that loading reads, and no notes or paths."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from ..hf import adapters
from ..hf.config import BASE_KEY, KEY, LEFT_OUT_KEY
from ..hf.files import CONFIG

MODEL_FIELDS = (
    *(KEY, BASE_KEY, LEFT_OUT_KEY, "model_type", "auto_map", "torch_dtype", "quantization_config"),
    *("rope_scaling", "rope_parameters", "layer_types", "hidden_act", "position_embedding_type", "tokenizer_class"),
    "per_layer_config",
)
TOKENIZER_FIELDS = (
    *("tokenizer_class", "processor_class", "backend", "errors", "added_tokens_decoder", "model_input_names"),
    *("chat_template", "response_schema", "response_template", "padding_side", "truncation_side", "auto_map"),
    *("truncation_strategy", "sp_model_kwargs", "pretokenize_regex", "prepend_scheme"),
)
_is_special_token = re.compile(
    r"(bos|eos|unk|sep|pad|cls|mask|\w*(image|video|audio|vision|[be]o[it])\w*)_token"
).fullmatch
# What PEFT reads only to start an adapter, from a text or a file of the user's.
ADAPTER_STARTS = (
    *("prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"),
    *("corda_config", "astra_config", "lora_ga_config"),
)
Json = dict[str, Any]


def _declared(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def _config_class(data: Json) -> Any:
    return CONFIG_MAPPING[data[KEY]["stock"]["model_type"] if KEY in data else data["model_type"]]


def _model(data: Json) -> set[str]:
    return {*MODEL_FIELDS, *_declared(_config_class(data))}


def _tokenizer(data: Json) -> set[str]:
    return {*TOKENIZER_FIELDS, *(key for key in data if _is_special_token(key) or key.endswith("_special_tokens"))}


def _adapter(data: Json) -> set[str]:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    kind = (adapters.from_saved(data).stock if KEY in data else data)["peft_type"]
    return {KEY, *_declared(PEFT_TYPE_TO_CONFIG_MAPPING[kind])} - set(ADAPTER_STARTS)


FIELDS: dict[str, Callable[[Json], set[str]]] = {
    CONFIG: _model,
    "generation_config.json": lambda _: set(vars(GenerationConfig())),
    "tokenizer_config.json": _tokenizer,
    adapters.CONFIG_FILE: _adapter,
}


def safe_config(name: str, data: Json) -> Json:
    """The known fields of the config file `name`, and any others that hold a single number."""
    return _only(data, FIELDS[name](data), _config_class(data).sub_configs if name == CONFIG else {})


def _only(data: Json, known: set[str], parts: dict[str, Any]) -> Json:
    """`parts` has the classes of the configs within this one, such as a text decoder's and a vision tower's."""
    safe = {key: value for key, value in data.items() if key in known or isinstance(value, int | float | None)}
    for key, kind in parts.items():
        if isinstance(part := data.get(key), dict):
            kind = _config_class(part) if kind in (AutoConfig, PreTrainedConfig) else kind
            safe[key] = _only(part, {*MODEL_FIELDS, *_declared(kind)}, kind.sub_configs)
    return safe
