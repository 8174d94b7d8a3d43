"""Keeping the pattern in a PEFT adapter that is saved by itself.

A PEFT wrapper may be added after `patch`, so it cannot be wrapped. But it asks the model for its `state_dict` just
before it writes each adapter's config, and that marks the config for one save.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import overrides
from ..config import KEY, MODEL_TYPE
from ..pattern import Pattern, check_format

FORMAT_VERSION = 1
CONFIG_FILE = "adapter_config.json"


def state_dict(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    unmark(model)
    if pattern := getattr(model.config, KEY, None):
        section = {"format_version": FORMAT_VERSION, "pattern": pattern, "architecture": type(model).__name__}
        for config in vars(model).get("peft_config", {}).values():
            overrides.install(config, "save_pretrained", functools.partial(_save, section))
    return original(*args, **kwargs)


def unmark(model: Any) -> None:
    for config in vars(model).get("peft_config", {}).values():
        overrides.remove_all(config)


def _save(section: dict[str, Any], config: Any, original: Callable[..., Any], folder: str, **kwargs: Any) -> None:
    overrides.remove_all(config)
    original(folder, **kwargs)
    path = Path(folder, CONFIG_FILE)
    data = json.loads(path.read_bytes())
    # Stock PEFT stops at the unknown type, instead of putting the adapter on a model with full attention.
    data |= {KEY: {**section, "stock": {"peft_type": data["peft_type"]}}, "peft_type": MODEL_TYPE}
    path.write_text(json.dumps(data, indent=2, sort_keys=True), encoding="utf-8")


def from_saved(data: dict[str, Any]) -> tuple[Pattern, str, dict[str, Any]]:
    """The pattern, the name of the model's class, and the stock adapter config."""
    section = data[KEY]
    check_format("adapter", section, FORMAT_VERSION, {"pattern", "architecture", "stock"})
    stock = {name: value for name, value in data.items() if name != KEY} | section["stock"]
    return Pattern.from_dict(section["pattern"]), section["architecture"], stock
