"""Which back end serves a call."""

import functools
from typing import Any

from torch import Tensor

from ..errors import InputError
from .cpu import Cpu
from .explicit import Explicit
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


def choose_backend(name: str, q: Tensor, dropout: float, softcap: float | None, is_plain: bool, pins: int) -> Portable:
    """`is_plain`: the attention is causal, and heads are rotated whole or not at all."""
    if name == "triton" and is_plain and not (softcap or pins) and _triton().applies(q, dropout):
        return _triton().Triton()
    on_cpu = name != "portable" and q.is_cpu
    # The portable back end widens the heads by the number of anchors.
    if softcap or (pins and (dropout or not on_cpu)):
        return Explicit(softcap)
    return _CPU if on_cpu else _PORTABLE
