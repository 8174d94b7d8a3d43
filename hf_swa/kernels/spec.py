"""What a layer's attention computes, in a form that an operator can take as an argument."""

import functools
import json
from typing import NamedTuple

from torch import Tensor

from ..models.rotary import Rotary
from ..spec.pattern import HeadGroup, Rule


class AttentionSpec(NamedTuple):
    groups: tuple[HeadGroup, ...]
    sinks: int  # of the pattern, whichever rules this layer has
    frequencies: str | None = None  # the path of the rotary buffer that this layer uses
    exact_from: int = 2**62
    first_rotated: int = 0  # channel
    interleaved: bool = False
    softcap: float | None = None
    two_sided: bool = False  # an encoder's

    def rotary(self, inv_freq: Tensor) -> Rotary:
        return Rotary(inv_freq, self.exact_from, self.first_rotated, self.interleaved)

    def to_json(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.lru_cache(1024)
    def from_json(text: str) -> "AttentionSpec":
        groups, *rest = json.loads(text)
        return AttentionSpec(tuple(HeadGroup(Rule(*rule), tuple(heads)) for rule, heads in groups), *rest)
