"""Moving queries and keys that the model has already rotated, so that the sinks stay at a bounded distance."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Turn(NamedTuple):
    """A rotation of each pair of channels, as two tensors as wide as a head."""

    cos: Tensor
    sin: Tensor  # its first half negated

    @classmethod
    def by(cls, angles: Tensor, like: Tensor) -> "Turn":
        cos, sin = angles.cos(), angles.sin()
        dtype = torch.promote_types(like.dtype, torch.float32)
        return cls(*(torch.cat(halves, -1).to(dtype).to(like.device) for halves in ((cos, cos), (-sin, sin))))

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


def shift(inv_freq: Tensor, source: np.ndarray, target: np.ndarray | int) -> Tensor:
    """The angles, [..., width / 2], that move a vector from position `source` to position `target`.

    Each end is rounded as the model rounds it (a float32 product with the frequencies that it holds now), so the
    rounding of a large position cancels instead of leaking into the distance.
    """
    frequencies = inv_freq.detach().to("cpu", torch.float32)
    a, b = (torch.from_numpy(np.asarray(x, dtype=np.float32))[..., None] * frequencies for x in (source, target))
    return b.double() - a.double()
