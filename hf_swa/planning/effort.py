"""How much work a command does. It follows from a named level, and never from the machine."""

from typing import Literal, NamedTuple

from ..errors import InputError


class Effort(NamedTuple):
    documents: int  # that the model writes when there is no data
    calibration_steps: int
    steps: int
    samples: int  # in each cell of the needle grid


EffortLevel = Literal["low", "medium", "high", "max"]
DEFAULT_EFFORT = "medium"
EFFORTS = {
    "low": Effort(16, 20, 20, 4),
    "medium": Effort(32, 40, 80, 8),
    "high": Effort(64, 120, 140, 16),
    "max": Effort(256, 200, 400, 32),
}


def effort_named(name: str) -> Effort:
    if name not in list(EFFORTS):
        raise InputError(f"effort must be {' or '.join(EFFORTS)}, got {name!r}")
    return EFFORTS[name]
