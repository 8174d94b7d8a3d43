"""Which back end serves a call."""

from torch import Tensor

from .base import Backend
from .cpu import Cpu
from .portable import Portable

BACKENDS = ("auto", "portable")
_CPU, _PORTABLE = Cpu(), Portable()


def choose_backend(name: str, q: Tensor, dropout: float) -> Backend:
    return _CPU if name != "portable" and q.is_cpu else _PORTABLE
