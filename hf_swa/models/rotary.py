"""Rotary positions: angles that stay exact in an endless stream, and moving vectors that are already rotated."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_UNIT = 2 * math.pi / 2**64


class Rotation(NamedTuple):
    """Of each pair of channels, as two float32 tensors as wide as the rotated run of a head."""

    cos: Tensor
    sin: Tensor  # negated for the first channel of each pair
    first: int = 0  # channel of the run
    interleaved: bool = False  # a channel's partner is its neighbour, and not half the run away

    def at(self, index: int) -> "Rotation":
        return Rotation(self.cos[index], self.sin[index], self.first, self.interleaved)

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin, self.first, self.interleaved)

    def apply(self, x: Tensor) -> Tensor:
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            before, run, after = x.split([self.first, width, x.shape[-1] - self.first - width], -1)
            return torch.cat([before, self.apply(run), after], -1)
        partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if self.interleaved else x.roll(width // 2, -1)
        return torch.addcmul(x * self.cos, partners, self.sin).to(x.dtype)


def exact_angles(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """In [-pi, pi]. A whole turn counts as 2**64, so the integer product drops whole turns as it overflows."""
    return (positions * (inv_freq * (1 / _UNIT)).long()).float() * _UNIT


class Rotary(NamedTuple):
    """How a layer's queries and keys have been rotated."""

    inv_freq: Tensor
    exact_from: int  # the first position with `exact_angles`
    first: int = 0
    interleaved: bool = False

    def angles(self, positions: Tensor) -> Tensor:
        """[..., width / 2], in [-pi, pi] so that differences lose nothing.

        They are rounded as the model rounds them, with the frequencies that it holds now, so the rounding cancels when
        a vector is moved, instead of leaking into the distance.
        """
        positions, frequencies = positions[..., None], self.inv_freq.to(positions.device, torch.float32)
        stock = positions * frequencies
        stock = torch.atan2(stock.sin(), stock.cos())
        return torch.where(positions < self.exact_from, stock, exact_angles(frequencies, positions))

    def rotation(self, angles: Tensor) -> Rotation:
        cos, sin, axis = angles.cos(), angles.sin(), -1 if self.interleaved else -2
        cos, sin = (torch.stack(pair, axis).flatten(-2) for pair in ((cos, cos), (-sin, sin)))
        return Rotation(cos, sin, self.first, self.interleaved)
