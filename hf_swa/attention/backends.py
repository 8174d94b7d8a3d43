"""Which back end serves a call."""

import functools
from typing import Any

from torch import Tensor

from ..errors import InputError
from .base import Backend
from .cpu import Cpu
from .portable import Portable

BACKENDS = ("auto", "portable", "triton")
_CPU, _PORTABLE = Cpu(), Portable()


@functools.cache
def _triton() -> Any:
    from . import triton_backend

    return triton_backend


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise InputError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    if name == "triton":
        try:
            _triton()
        except ImportError as error:
            raise InputError(f"the triton back end needs Triton: {error}") from error


def choose_backend(name: str, q: Tensor, dropout: float) -> Backend:
    if name == "triton" and _triton().applies(q, dropout):
        return _triton().Triton()
    return _CPU if name != "portable" and q.is_cpu else _PORTABLE
