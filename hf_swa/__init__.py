"""Sliding-window and hybrid attention, with sink tokens, for existing Transformers models."""

from .adapt.calibration import calibrate
from .cache import WindowCache
from .checkpoint.loading import load
from .commands import convert, evaluate, train
from .errors import InputError, RollbackError, UnsupportedError
from .patching import get_pattern, patch, set_backend, unpatch
from .pattern import Pattern

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Pattern",
    "RollbackError",
    "UnsupportedError",
    "WindowCache",
    "calibrate",
    "convert",
    "evaluate",
    "get_pattern",
    "load",
    "patch",
    "set_backend",
    "train",
    "unpatch",
]
