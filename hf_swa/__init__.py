"""Sliding-window and hybrid attention, with sink tokens, for existing Transformers models."""

from .cache import WindowCache
from .checkpoint.loading import load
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
    "get_pattern",
    "load",
    "patch",
    "set_backend",
    "unpatch",
]
