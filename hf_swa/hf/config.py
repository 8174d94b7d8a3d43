"""The config of a patched model: the stock one in memory, and one that stock Transformers refuses on disk."""

import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from ..errors import UnsupportedError
from ..models.families import FAMILIES
from ..runtime.attention import IMPLEMENTATION
from ..spec.pattern import Pattern, check_format
from .architectures import as_auto, as_stock
from .registration import MODEL_TYPE

FORMAT_VERSION = 1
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
# Auto classes stop at the unknown model type. A family's own class only warns about that, but stops at a field of
# the wrong type, and quotes it.
GUARDS = {
    "model_type": MODEL_TYPE,
    "initializer_range": (
        "This is a sliding-window checkpoint. Install hf_swa and load it with hf_swa.load(path), "
        "or with AutoModelForCausalLM after `import hf_swa`."
    ),
}


class PatchedConfig:
    """Mixed into a family's config class. `model_type` stays stock, as weight conversion and PEFT depend on it."""

    hf_swa: dict[str, Any]  # the pattern

    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        """Remembered for `unpatch`; a caller's choice never replaces the pattern."""
        remembered = vars(self).get("_attn_implementation_internal")
        self._attn_implementation_internal = remembered if value == IMPLEMENTATION else value

    def to_json_string(self, use_diff: bool = True) -> str:
        data = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        if KEY in data:
            stock = {name: data[name] for name in GUARDS}
            data |= {**GUARDS, KEY: {"format_version": FORMAT_VERSION, "pattern": data[KEY], "stock": stock}}
            data["auto_map"] = AUTO_MAP
            if data.get("architectures"):
                data["architectures"] = as_stock(data["architectures"], stock["model_type"])
        return json.dumps(data, indent=2, sort_keys=True) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, STUB_FILE).write_text(STUB, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Reads a saved config too, as PEFT has it do when the base model is a patched checkpoint."""
        if config_dict.get("model_type") == MODEL_TYPE:
            return from_saved(config_dict, **kwargs)
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    def without_pattern(self) -> Any:
        return without_pattern(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.model_type,), vars(self)  # type: ignore[attr-defined]


def _blank(model_type: str) -> Any:
    return object.__new__(patched_class(model_type))


@functools.cache
def patched_class(model_type: str) -> type:
    from .auto import register  # noqa: PLC0415 - it needs patch(), which needs this module

    stock = CONFIG_MAPPING[model_type]
    # Keeping the stock __init__ keeps its checks of field types.
    made = type(
        f"Patched{stock.__name__}", (PatchedConfig, stock), {"__init__": stock.__init__, "__module__": __name__}
    )
    register(made, stock)
    return made


def with_pattern(config: Any, pattern: Pattern, origin: dict[str, Any] | None) -> Any:
    """A patched copy. Models built from one config share it, so the original must not change."""
    config = copy.deepcopy(config)
    if origin and not origin["folder"] and not isinstance(config, PatchedConfig):
        setattr(config, BASE_KEY, {key: origin[key] for key in ("name", "revision")})
    config.__class__ = patched_class(config.model_type)
    setattr(config, KEY, pattern.to_dict())
    return config


def without_pattern(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.__class__ = CONFIG_MAPPING[config.model_type]
    delattr(config, KEY)
    config.architectures = as_stock(config.architectures, config.model_type)
    for key in (BASE_KEY, LEFT_OUT_KEY):
        vars(config).pop(key, None)
    return config


def saved_pattern(config: Any) -> Pattern | None:
    return Pattern.from_dict(config.hf_swa) if isinstance(config, PatchedConfig) else None


def from_saved(data: dict[str, Any], **kwargs: Any) -> Any:
    """The inverse of `to_json_string`, with the arguments and result of Transformers' `from_dict`."""
    section = data.get(KEY)
    check_format("checkpoint", section, FORMAT_VERSION, {"pattern", "stock"})
    assert section is not None
    pattern = Pattern.from_dict(section["pattern"])
    data = {**data, **section["stock"], KEY: pattern.to_dict()}
    data.pop("auto_map", None)
    if data["model_type"] not in FAMILIES:
        raise UnsupportedError(f"this hf_swa does not support the {data['model_type']!r} architecture; upgrade it")
    data["architectures"] = as_auto(data.get("architectures"), data["model_type"])
    return patched_class(data["model_type"]).from_dict(data, **kwargs)  # type: ignore[attr-defined]
