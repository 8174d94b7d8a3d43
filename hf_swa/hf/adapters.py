"""Keeping the pattern in a PEFT adapter that is saved by itself.

A PEFT wrapper may be added after `patch`, so it cannot be wrapped. Instead its adapter configs are marked whenever the
patched model is patched, run or asked for its `state_dict`, and a marked config writes the pattern when it is saved.
"""

import copy
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..runtime.attachment import attachment_of
from ..spec import formats
from ..spec.pattern import Pattern
from . import overrides
from .config import KEY
from .origin import Origin, commit_of, record_of
from .saving import staged

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
GUARD = "load this sliding-window adapter with hf_swa.load(path)"
# Stock PEFT stops at the first and vLLM at the second, instead of putting the adapter on a model with full attention.
GUARDED = "peft_type", "init_lora_weights"


def configs_of(module: Any) -> dict[str, Any]:
    """LoRA keeps its configs on the model itself, and prompt tuning on the wrapper."""
    return vars(module).get("peft_config") or vars(module).get("_peft_config") or {}


def mark(configs: dict[str, Any], model: Any, is_saving: bool = False) -> None:
    """Bring the marks up to date with the model's pattern, or take them off if it has none."""
    pattern = getattr(model.config, KEY, None)
    section = {"format_version": formats.ADAPTER.version, "pattern": pattern, "architecture": type(model).__name__}
    attachment = attachment_of(model.base_model)
    save = functools.partial(_save, section, attachment.origin if attachment else None)
    for name, config in configs.items():
        if "save_pretrained" in vars(config):
            overrides.remove_all(config)
        elif pattern:
            configs[name] = copy.copy(config)  # the caller may use the same config for an unpatched model
            if is_saving:  # PEFT already holds the original
                overrides.install(config, "save_pretrained", functools.partial(save, True))
        if pattern:
            overrides.install(configs[name], "save_pretrained", functools.partial(save, False))


def state_dict(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    holder = _asking_module(model) if kwargs.get("prefix") else None
    if isinstance(holder, PreTrainedModel) and not hasattr(holder.config, KEY):
        raise InputError(
            f"only a part of this {type(holder).__name__} is patched, so it would be saved without the pattern; "
            "call hf_swa.patch on the whole model"
        )
    for each in (model, holder) if holder and kwargs["prefix"] == "base_model." else (model,):
        mark(configs_of(each), model, is_saving=True)
    return original(*args, **kwargs)


def _asking_module(model: Any) -> Any:
    """The module whose `state_dict` has called this model's. PyTorch keeps no link upwards."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code is nn.Module.state_dict.__code__ and frame.f_locals["self"] is not model):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _save(
    section: dict[str, Any],
    origin: Origin | None,
    once: bool,
    config: Any,
    original: Callable[..., Any],
    folder: str,
    **kwargs: Any,
) -> None:
    if once:
        overrides.remove_all(config)
    with staged(Path(folder)) as staging:  # so that no config without the pattern is ever there
        original(str(staging), **kwargs)
        data = json.loads((staging / CONFIG_FILE).read_bytes())
        base = None
        if origin and origin["name"] == data["base_model_name_or_path"]:
            data["revision"], base = data["revision"] or commit_of(origin), record_of(origin)
        stock = {name: data[name] for name in GUARDED if name in data}
        data |= {KEY: {**section, "base": base, "stock": stock}} | dict.fromkeys(stock, GUARD)
        (staging / CONFIG_FILE).write_text(json.dumps(data, indent=2, sort_keys=True), encoding="utf-8")


class Saved(NamedTuple):
    pattern: Pattern
    architecture: str  # the name of the base model's class
    base: dict[str, Any] | None  # how to recognise its weights
    stock: dict[str, Any]  # the config as PEFT reads it


def from_saved(data: dict[str, Any]) -> Saved:
    section = data[KEY]
    if isinstance(section, dict) and section.get("format_version") == 1:
        section = section | {"base": None}
    formats.ADAPTER.check(section, {"pattern", "architecture", "base", "stock"})
    stock = {name: value for name, value in data.items() if name != KEY} | section["stock"]
    return Saved(Pattern.from_dict(section["pattern"]), section["architecture"], section["base"], stock)
