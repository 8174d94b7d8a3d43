"""Rotary positions: angles that stay exact in an endless stream, and moving vectors that are already rotated."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

EXACT_FROM = "_hf_swa_exact_from"  # on a rotary module: the first position whose angles we compute
HIGHEST: ContextVar[int | None] = ContextVar("the running call's highest position, if the host knows", default=None)
_UNIT = 2 * math.pi / 2**64


class Rotation(NamedTuple):
    """Of each pair of channels, as two float32 tensors as wide as the rotated part of a head."""

    cos: Tensor
    sin: Tensor  # its first half negated

    def at(self, index: int) -> "Rotation":
        return Rotation(self.cos[index], self.sin[index])

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)

    def apply(self, x: Tensor) -> Tensor:
        if (width := self.cos.shape[-1]) < x.shape[-1]:
            return torch.cat([self.apply(x[..., :width]), x[..., width:]], -1)
        return torch.addcmul(x * self.cos, x.roll(width // 2, -1), self.sin).to(x.dtype)


def _exact_angles(inv_freq: Tensor, positions: Tensor) -> Tensor:
    """In [-pi, pi]. A whole turn counts as 2**64, so the integer product drops whole turns as it overflows."""
    return (positions * (inv_freq * (1 / _UNIT)).long()).float() * _UNIT


class Rotary(NamedTuple):
    """How a layer's queries and keys have been rotated."""

    inv_freq: Tensor
    exact_from: int

    def angles(self, positions: Tensor) -> Tensor:
        """[..., width / 2], in [-pi, pi] so that differences lose nothing.

        They are rounded as the model rounds them, with the frequencies that it holds now, so the rounding cancels when
        a vector is moved, instead of leaking into the distance.
        """
        positions, frequencies = positions[..., None], self.inv_freq.to(positions.device, torch.float32)
        stock = positions * frequencies
        stock = torch.atan2(stock.sin(), stock.cos())
        return torch.where(positions < self.exact_from, stock, _exact_angles(frequencies, positions))

    def rotation(self, angles: Tensor) -> Rotation:
        cos, sin = angles.cos(), angles.sin()
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def frequencies_name(module: Any, layer_type: str | None) -> str:
    """Some families have a set for each kind of layer."""
    return "inv_freq" if hasattr(module, "inv_freq") else f"{layer_type}_inv_freq"


def exact_forward(
    module: Any, forward: Callable[..., Any], /, position_ids: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Wraps the rotary module, whose float32 product of position and frequency is off by a radian at 2**24.

    For a late token the module gives the values of position 0, which hold its scale; they are turned from there.
    """
    exact_from = getattr(module, EXACT_FROM, 2**62)
    if not torch.compiler.is_compiling() and (highest := HIGHEST.get()) is not None and highest < exact_from:
        return forward(position_ids=position_ids, **kwargs)
    late = position_ids * (position_ids >= exact_from)
    cos, sin = forward(position_ids=position_ids - late, **kwargs)
    inv_freq = getattr(module, frequencies_name(module, kwargs.get("layer_type"))).to(cos.device, torch.float32)
    angles = _exact_angles(inv_freq, (late[0] if late.ndim == 3 else late).long().unsqueeze(-1))
    angles = torch.cat([angles, angles], -1)
    return (cos * angles.cos()).to(cos.dtype), torch.addcmul(sin, cos, angles.sin()).to(sin.dtype)
