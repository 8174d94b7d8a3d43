"""Which back end serves a call."""

import functools
from typing import Any

import torch

from ..errors import InputError
from ..spec.rounding import BITS
from . import flash
from .base import Backend
from .cpu import Cpu
from .packed import Packed
from .portable import Portable

BACKENDS = ("auto", "portable", "triton")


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


@torch.compiler.assume_constant_result
def choose(name: str, device: torch.device, dtype: torch.dtype, width: int, dropout: float, needs_scores: bool) -> str:
    """From the user's choice to the kernels that can serve it."""
    if name == "portable" or needs_scores:
        return "portable"
    stock = "flash" if flash.applies(device, dtype, width, dropout) else "portable"
    if stock == "portable" and device.type == "cpu" and not dropout:
        stock = "cpu"
    return f"triton+{stock}" if name == "triton" and _triton().applies(device, dtype, width, dropout) else stock


@torch.compiler.assume_constant_result
def packs_decode(kernels: str) -> bool:
    """Which of the two descriptions of the cache `Backend.decode` takes."""
    return kernels not in ("cpu", "portable", *BITS)


@functools.cache
def backend(kernels: str) -> Backend:
    """By a name from `choose`; or by a `kv_dtype`, to decode over entries in that format."""
    if kernels in BITS:
        return Packed(kernels)
    if kernels.startswith("triton+"):
        return _triton().Triton(backend(kernels.removeprefix("triton+")))
    return {"cpu": Cpu, "flash": flash.Flash, "portable": Portable}[kernels]()
