"""Sliding-window and hybrid attention, with sink tokens, for existing Transformers models."""

import importlib
from typing import TYPE_CHECKING, Any

from . import lazy
from .errors import InputError, QualityError, RollbackError, UnsupportedError
from .pattern import Pattern

if TYPE_CHECKING:
    from .adapt.calibration import calibrate
    from .cache import WindowCache
    from .checkpoint.export import export
    from .checkpoint.loading import load
    from .checkpoint.publishing import publish
    from .checkpoint.registration import CheckpointConfig
    from .commands.inspection import inspect
    from .commands.stages import convert, evaluate, report, train
    from .patching import get_pattern, patch, set_backend, unpatch

__version__ = "0.2.0"
__all__ = [
    "CheckpointConfig",
    "InputError",
    "Pattern",
    "QualityError",
    "RollbackError",
    "UnsupportedError",
    "WindowCache",
    "calibrate",
    "convert",
    "evaluate",
    "export",
    "get_pattern",
    "inspect",
    "load",
    "patch",
    "publish",
    "report",
    "set_backend",
    "train",
    "unpatch",
]
# Imported on first use, as PyTorch takes seconds to load and `hf-swa --help` needs none of it.
_MODULES = {
    "adapt.calibration": ("calibrate",),
    "cache": ("WindowCache",),
    "checkpoint.export": ("export",),
    "checkpoint.loading": ("load",),
    "checkpoint.publishing": ("publish",),
    "checkpoint.registration": ("CheckpointConfig",),
    "commands.inspection": ("inspect",),
    "commands.stages": ("convert", "evaluate", "report", "train"),
    "patching": ("get_pattern", "patch", "set_backend", "unpatch"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


lazy.import_after("transformers.models.auto.configuration_auto", f"{__name__}.checkpoint.registration")
