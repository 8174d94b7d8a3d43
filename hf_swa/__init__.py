"""Sliding-window and hybrid attention, with sink tokens, for existing Transformers models."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import InputError, QualityError, RollbackError, UnsupportedError
from .hf import lazy
from .spec.layers import LayerSpec, RotarySpec
from .spec.pattern import Pattern

if TYPE_CHECKING:
    from .adapt.calibration import calibrate
    from .cache import WindowCache
    from .commands.convert import convert
    from .commands.evaluate import evaluate
    from .commands.inspect import inspect
    from .commands.report import report
    from .commands.train import train
    from .hf.loading import load
    from .hf.patching import get_pattern, patch, set_backend, unpatch
    from .hf.registration import CheckpointConfig
    from .hub.export import export
    from .hub.publishing import publish
    from .models.exceptions import register_model
    from .models.inspection import model_spec
    from .models.spec import ModelSpec

__version__ = "0.4.0"
__all__ = [
    "CheckpointConfig",
    "InputError",
    "LayerSpec",
    "ModelSpec",
    "Pattern",
    "QualityError",
    "RollbackError",
    "RotarySpec",
    "UnsupportedError",
    "WindowCache",
    "calibrate",
    "convert",
    "evaluate",
    "export",
    "get_pattern",
    "inspect",
    "load",
    "model_spec",
    "patch",
    "publish",
    "register_model",
    "report",
    "set_backend",
    "train",
    "unpatch",
]
# Imported on first use, as PyTorch takes seconds to load and `hf-swa --help` needs none of it.
_MODULES = {
    "adapt.calibration": ("calibrate",),
    "models.exceptions": ("register_model",),
    "models.inspection": ("model_spec",),
    "models.spec": ("ModelSpec",),
    "cache": ("WindowCache",),
    "hub.export": ("export",),
    "hf.loading": ("load",),
    "hub.publishing": ("publish",),
    "hf.registration": ("CheckpointConfig",),
    **{f"commands.{name}": (name,) for name in ("convert", "evaluate", "inspect", "report", "train")},
    "hf.patching": ("get_pattern", "patch", "set_backend", "unpatch"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


lazy.import_after("transformers.models.auto.configuration_auto", f"{__name__}.hf.registration")
