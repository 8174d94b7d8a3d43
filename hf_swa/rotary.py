"""Rotary positions: angles that stay exact in an endless stream, and moving vectors that are already rotated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

EXACT_FROM = "_hf_swa_exact_from"  # on a rotary module: the first position whose angles we compute
_UNIT = 2 * math.pi / 2**64


class Turn(NamedTuple):
    """A rotation of each pair of channels, as two tensors as wide as the rotated part of a head."""

    cos: Tensor
    sin: Tensor  # its first half negated

    @classmethod
    def by(cls, angles: Tensor, like: Tensor) -> "Turn":
        cos, sin = angles.cos(), angles.sin()
        dtype = torch.promote_types(like.dtype, torch.float32)
        return cls(*(torch.cat(halves, -1).to(dtype).to(like.device) for halves in ((cos, cos), (-sin, sin))))

    def __call__(self, x: Tensor) -> Tensor:
        if (width := self.cos.shape[-1]) < x.shape[-1]:
            return torch.cat([self(x[..., :width]), x[..., width:]], -1)
        return torch.addcmul(x * self.cos, x.roll(width // 2, -1), self.sin)


def _exact_angles(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """In [-pi, pi]. A whole turn counts as 2**64, so the integer product drops whole turns as it overflows."""
    return (positions[..., None] * (inv_freq.float() * (1 / _UNIT)).long()).float() * _UNIT


@dataclass(frozen=True, eq=False)
class Rotary:
    """How a layer's queries and keys have been rotated."""

    inv_freq: Tensor
    exact_from: int = 2**62

    def shift(self, source: np.ndarray, target: np.ndarray | int) -> Tensor:
        """The angles, [..., width / 2], that move a vector from position `source` to position `target`.

        Each end is rounded as the model rounds it, with the frequencies that it holds now, so the rounding cancels
        instead of leaking into the distance.
        """
        frequencies = self.inv_freq.detach().to("cpu", torch.float32)

        def angles(at: np.ndarray | int) -> Tensor:
            positions = torch.from_numpy(np.array(at, dtype=np.int64))
            stock = positions[..., None].float() * frequencies
            if np.max(at, initial=0) < self.exact_from:
                return stock.double()
            return torch.where(
                positions[..., None] < self.exact_from, stock, _exact_angles(frequencies, positions)
            ).double()

        return angles(target) - angles(source)


def frequencies_of(module: Any, layer_type: str | None) -> Tensor:
    """Some families have a set for each kind of layer."""
    return module.inv_freq if hasattr(module, "inv_freq") else getattr(module, f"{layer_type}_inv_freq")


def exact_forward(
    module: Any, forward: Callable[..., Any], /, position_ids: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Wraps the rotary module, whose float32 product of position and frequency is off by a radian at 2**24.

    For a late token the module gives the values of position 0, which hold its scale; they are turned from there.
    """
    late = position_ids >= vars(module).get(EXACT_FROM, 2**62)
    cos, sin = forward(position_ids=position_ids.masked_fill(late, 0), **kwargs)
    positions = (position_ids * late).long()
    inv_freq = frequencies_of(module, kwargs.get("layer_type")).to(cos.device)
    angles = _exact_angles(inv_freq, positions[0] if positions.ndim == 3 else positions).repeat(1, 1, 2)
    return (cos * angles.cos()).to(cos.dtype), (sin + cos * angles.sin()).to(sin.dtype)
