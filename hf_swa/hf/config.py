"""The config of a patched model: the stock one in memory, and one that stock Transformers refuses on disk."""

import copy
import functools
import json
import os
from pathlib import Path
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import custom_object_save

from ..errors import InputError, UnsupportedError
from ..runtime.attention import IMPLEMENTATION
from ..spec import formats
from ..spec.pattern import Pattern
from .architectures import as_auto, as_stock
from .files import MODEL_TYPE

KEY = "hf_swa"
BASE_KEY = "hf_swa_base"  # the Hub model that the checkpoint was made from, if it was
LEFT_OUT_KEY = "hf_swa_left_out"  # the parts of that model that the checkpoint lacks, such as a vision tower
STUB_FILE = "configuration_hf_swa.py"
AUTO_MAP = {"AutoConfig": STUB_FILE.replace(".py", ".Config")}
STUB = '''"""Loads this sliding-window checkpoint under trust_remote_code=True, through the installed hf_swa plugin."""

import hf_swa


class Config(hf_swa.CheckpointConfig):
    pass
'''
# Auto classes stop at the unknown model type. A model's own class only warns about that, but stops at a field of
# the wrong type, and quotes it.
GUARD = (
    "This is a sliding-window checkpoint. Install hf_swa and load it with hf_swa.load(path), "
    "or with AutoModelForCausalLM after `import hf_swa`."
)
GUARDED = "initializer_range", "vocab_size"  # the first of these that the text model's config has


class PatchedConfig:
    """Mixed into a stock config class. `model_type` stays stock, as weight conversion and PEFT depend on it."""

    hf_swa: dict[str, Any]  # the pattern; the text part of a multimodal config has none of its own
    stock_class: ClassVar[Any]
    has_own_code: ClassVar[bool]  # the model is remote code

    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        """Remembered for `unpatch`; a caller's choice never replaces the pattern."""
        if isinstance(value, str) and value.startswith("vllm"):
            raise UnsupportedError(
                "vLLM has not loaded the hf_swa plugin; install hf_swa where vLLM runs, and name hf_swa in "
                "VLLM_PLUGINS if that is set"
            )
        if value != IMPLEMENTATION:
            self.stock_class._attn_implementation.fset(self, value)
        vars(self).setdefault("_attn_implementation_internal", None)

    def to_json_string(self, use_diff: bool = True) -> str:
        data = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        if KEY in data:
            stock = {"model_type": data["model_type"], **_guard(self, data)}
            stock |= {"auto_map": data.get("auto_map", {})} if self.has_own_code else {}
            section = {"format_version": formats.CHECKPOINT.version, "pattern": data[KEY], "stock": stock}
            data |= {"model_type": MODEL_TYPE, KEY: section, "auto_map": AUTO_MAP}
            if data.get("architectures"):
                data["architectures"] = as_stock(data["architectures"], self.stock_class)
        return json.dumps(data, indent=2, sort_keys=True) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if KEY not in vars(self):
            raise InputError("the text decoder of a patched multimodal model holds no pattern; save the whole model")
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, STUB_FILE).write_text(STUB, encoding="utf-8")
        if self.stock_class.is_remote_code():
            custom_object_save(without_pattern(self), save_directory, config=self)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Reads a saved config too, as PEFT has it do when the base model is a patched checkpoint."""
        if config_dict.get("model_type") == MODEL_TYPE:
            config_dict = as_in_memory(config_dict, cls.stock_class)
        result = super().from_dict(config_dict, **kwargs)  # type: ignore[misc]
        _make_patched(result[0] if isinstance(result, tuple) else result, cls.has_own_code)
        return result

    @classmethod
    def is_custom_code(cls) -> bool:
        """Transformers 5.17 renames the layer types of a class that is not its own."""
        return cls.stock_class.is_custom_code()

    def without_pattern(self) -> Any:
        return without_pattern(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.stock_class, self.has_own_code), vars(self)


def _guard(config: Any, data: dict[str, Any]) -> dict[str, Any]:
    """Put the guard into the text model's fields, which some classes read alone, and return what it replaced."""
    text = config.get_text_config()
    for name in config.sub_configs:
        if getattr(config, name, None) is text:
            return {name: _guard(text, data[name])}
    name = next(name for name in GUARDED if name in vars(text))
    data[name] = GUARD
    return {name: getattr(text, name)}


def _blank(stock: type, has_own_code: bool) -> Any:
    return object.__new__(patched_class(stock, has_own_code))


@functools.cache
def patched_class(stock: Any, has_own_code: bool) -> Any:
    # Keeping the stock __init__ keeps its checks of field types. Without `_auto_class`, a save does not copy this file.
    fields = {"__init__": stock.__init__, "__module__": __name__, "_auto_class": None}
    fields |= {"stock_class": stock, "has_own_code": has_own_code}
    return type(f"Patched{stock.__name__}", (PatchedConfig, stock), fields)


def _make_patched(config: Any, has_own_code: bool) -> None:
    for each in (config, config.get_text_config()):
        if not isinstance(each, PatchedConfig):
            each.__class__ = patched_class(each.__class__, has_own_code)


def with_pattern(config: Any, pattern: Pattern, origin: dict[str, Any] | None, has_own_code: bool) -> Any:
    """A patched copy. Models built from one config share it, so the original must not change."""
    config = copy.deepcopy(config)
    if origin and not origin["folder"] and not isinstance(config, PatchedConfig):
        setattr(config, BASE_KEY, {key: origin[key] for key in ("name", "revision")})
    _make_patched(config, has_own_code)
    setattr(config, KEY, pattern.to_dict())
    return config


def without_pattern(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        each.__class__ = getattr(each, "stock_class", type(each))
    config.architectures = as_stock(config.architectures, type(config))
    for key in (KEY, BASE_KEY, LEFT_OUT_KEY):
        vars(config).pop(key, None)
    return config


def saved_pattern(config: Any) -> Pattern | None:
    return Pattern.from_dict(config.hf_swa) if isinstance(config, PatchedConfig) and KEY in vars(config) else None


def stock_fields(data: dict[str, Any]) -> dict[str, Any]:
    """What a saved config's guards stand in for."""
    formats.CHECKPOINT.check(data.get(KEY), {"pattern", "stock"})
    return data[KEY]["stock"]


def class_of_saved(data: dict[str, Any]) -> Any:
    stock = stock_fields(data)
    if "auto_map" in stock:
        raise InputError("this checkpoint has code of its own; load it with hf_swa.load(path, trust_remote_code=True)")
    if stock["model_type"] not in CONFIG_MAPPING:
        raise UnsupportedError(f"this Transformers does not know the {stock['model_type']!r} architecture; upgrade it")
    return patched_class(CONFIG_MAPPING[stock["model_type"]], False)


def as_in_memory(data: dict[str, Any], stock_class: Any) -> dict[str, Any]:
    """The inverse of `to_json_string`."""
    fields = {name: value for name, value in data.items() if name != "auto_map"} | stock_fields(data)
    fields |= {name: data[name] | fields[name] for name in stock_class.sub_configs if name in stock_fields(data)}
    pattern = Pattern.from_dict(data[KEY]["pattern"])
    return fields | {KEY: pattern.to_dict(), "architectures": as_auto(data.get("architectures"), stock_class)}
