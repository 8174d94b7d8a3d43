"""A checkpoint's configs as they may be published: the fields that loading reads, and no notes or paths."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from ..hf import adapters
from ..hf.config import BASE_KEY, KEY, LEFT_OUT_KEY
from ..hf.files import CONFIG, LEGACY_TEMPLATE
from .source import PROCESSOR_FILES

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
# How quantized weights are stored, and which. Not what they were calibrated on, as `dataset` and `tokenizer` say.
QUANTIZATION_FIELDS = (
    *("quant_method", "quant_type", "quant_config", "quantization_mode", "quantization_status", "method", "version"),
    *("backend", "format", "fmt", "scale_fmt", "checkpoint_format", "packing_format", "tiling_mode", "linear_class"),
    *("weights", "activations", "activation_scheme", "data_type", "act_data_type", "dtype", "exllama_config", "meta"),
    *("bnb_4bit_quant_type", "bnb_4bit_quant_storage", "llm_int8_skip_modules", "skip_modules", "ignore", "exclude"),
    *("modules_to_convert", "modules_to_not_convert", "linear_weights_not_to_quantize", "ignored_layers", "shapes"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize", "dynamic"),
    *("dynamic_config", "extra_config", "config_groups", "kv_cache_scheme", "sparsity_config", "transform_config"),
    *("config_for_layers", "shared_layer_config", "module_config_overrides", "module_quant_configs", "tune_metadata"),
    *("forward_method", "transform_init", "matmul_backend", "quantize_backend", "export", "quant_mode"),
)
_is_quantization_field = re.compile(r"\w+_(dtype|quant_config)|\w*scale_rule").fullmatch
PROCESSOR_FIELDS = (
    *("auto_map", "chat_template", "size", "resample", "data_format", "input_data_format", "return_tensors"),
    *("padding", "padding_side", "padding_mode", "pad_mode", "truncation", "downsample_mode", "overflow_strategy"),
    *("vision_aspect_ratio", "vision_feature_select_strategy", "frame_timestamp_format", "video_sampling", "window"),
    *("win_function", "mel_filters_dtype", "query_prefix", "visual_prompt_prefix", "default_transcription_prompt"),
    *("model_input_names", "do_convert_rgb", "interpolation"),
)
_is_processor_field = re.compile(
    r"\w*(processor|extractor|tokenizer)_(class|type)|\w+_size|\w*(img|patch|tile)\w*_token"
).fullmatch
_is_part_of_processor = re.compile(r"\w+_processor|feature_extractor").fullmatch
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


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def _quantization(data: Json) -> set[str]:
    return {*QUANTIZATION_FIELDS, *(key for key in data if _is_quantization_field(key) or _is_numbers(data[key]))}


def _processor(data: Json) -> set[str]:
    named = (key for key in data if _is_processor_field(key) or _is_special_token(key) or _is_part_of_processor(key))
    return {*PROCESSOR_FIELDS, *named, *(key for key in data if _is_numbers(data[key]))}


# Fields that hold fields of their own. GPTQ's `meta` tells loading which release packed the weights.
INNER: dict[str, Callable[[Json], set[str]]] = {"quantization_config": _quantization, "meta": lambda _: {"quantizer"}}
FIELDS: dict[str, Callable[[Json], set[str]]] = {
    CONFIG: _model,
    "generation_config.json": lambda _: set(vars(GenerationConfig())),
    "tokenizer_config.json": _tokenizer,
    adapters.CONFIG_FILE: _adapter,
    LEGACY_TEMPLATE: lambda _: {"chat_template"},
    **dict.fromkeys(PROCESSOR_FILES, _processor),
}


def safe_config(name: str, data: Json) -> Json:
    """The known fields of the config file `name`, and any others that hold a single number."""
    return _only(data, FIELDS[name](data), _config_class(data).sub_configs if name == CONFIG else {})


def left_out(data: Json, safe: Json) -> list[str]:
    """The names of the fields that `safe` lacks, with a dot for one within another."""
    inner = (key for key in safe if isinstance(safe[key], dict))
    return sorted([*data.keys() - safe, *(f"{key}.{name}" for key in inner for name in left_out(data[key], safe[key]))])


def _only(data: Json, known: set[str], parts: dict[str, Any]) -> Json:
    """`parts` has the classes of the configs within this one, such as a text decoder's and a vision tower's."""
    safe = {key: value for key, value in data.items() if key in known or isinstance(value, int | float | None)}
    for key, kind in parts.items():
        if isinstance(part := data.get(key), dict):
            kind = _config_class(part) if kind in (AutoConfig, PreTrainedConfig) else kind
            safe[key] = _only(part, {*MODEL_FIELDS, *_declared(kind)}, kind.sub_configs)
    for key, part in safe.items():
        if isinstance(part, dict) and (fields := _processor if _is_part_of_processor(key) else INNER.get(key)):
            safe[key] = _only(part, fields(part), {})
    return safe
