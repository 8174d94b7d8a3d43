"""The patterns that a search chooses among."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .budget import Budget, Scores
from .layers import all_full
from .pattern import Pattern
from .rounding import read_kv_dtype
from .sizes import KVShape

WIDEST, NARROWEST, WINDOWS = 4096, 32, 5
FORMATS = ("int4", "int8", None)  # fp8 takes the bytes of int8, and rounds more
STEP = 1.03  # in bytes, from one rung to the next at least
MOST = 0.9  # of the original's cache; a larger one is not worth a conversion


class Candidate(NamedTuple):
    pattern: Pattern
    bytes: int
    is_plain: bool = False  # every head is full, so only the rounding is left
    trained: bool = False


Ladder = list[Candidate]  # of one window and format, with ever more of the ranking full


def windows_for(length: int) -> list[int]:
    """Powers of two up to a quarter of the length, widest first. A short length still gets two."""
    widest = min(1 << max((length // 4).bit_length() - 1, 1), WIDEST)
    return [widest >> n for n in range(widest.bit_length()) if n < 2 or widest >> n >= NARROWEST]


def middle(windows: Sequence[int]) -> int:
    """The window to calibrate for, and to try first."""
    return windows[min(WINDOWS, len(windows)) // 2]


class Space(NamedTuple):
    """All that a search may vary. Its bytes are those of one row of `length` tokens."""

    kv: KVShape
    length: int
    windows: Sequence[int]
    sinks: int
    kv_dtype: str | None  # as an option: None leaves it open
    unit: str
    limit: float | None = None

    @property
    def whole(self) -> int:
        return self.kv.allocated(None, self.length)

    @property
    def most(self) -> float:
        return min(math.inf if self.limit is None else self.limit, MOST * self.whole)

    def candidate(self, pattern: Pattern, is_plain: bool = False) -> Candidate:
        return Candidate(pattern, self.kv.allocated(pattern, self.length), is_plain)

    def is_useful(self, window: int) -> bool:
        """Whether it narrows some layer, and fits by itself."""
        bare = Pattern(window, self.sinks)
        narrows = not all(bare.leaves_alone(layer.window) for layer in self.kv.layers)
        return narrows and self.candidate(bare).bytes <= self.most

    def formats(self) -> list[str | None]:
        takes_int4 = all(layer.takes_int4 for layer in self.kv.layers)
        return [read_kv_dtype(self.kv_dtype)] if self.kv_dtype else [x for x in FORMATS if takes_int4 or x != "int4"]

    def ladders(self, scores: Scores | None) -> list[Ladder]:
        """The likeliest to win come first: the fewest bits, and windows from the middle outwards."""
        first = middle(self.windows)
        windows = sorted(self.windows, key=lambda window: max(window / first, first / window))
        starts = [Pattern(window, self.sinks, kv_dtype=name) for name in self.formats() for window in windows]
        return [ladder for start in starts if (ladder := self._ladder(start, scores))]

    def _ladder(self, start: Pattern, scores: Scores | None) -> Ladder:
        """It is thinned from the top, so the largest that fits is on it. Ladders share their ends where they can."""
        bare, *between, _ = Budget(self.kv, start, self.unit, 1.0, None, None).ladder(scores)
        plain = self.candidate(all_full(replace(start, window=min(self.windows)), self.kv.layers), is_plain=True)
        others = map(self.candidate, [*between[::-1], bare if self.kv_dtype else replace(bare, kv_dtype=None)])
        rungs: Ladder = []
        for each in (plain, *others):
            if each.bytes <= (rungs[-1].bytes / STEP if rungs else self.most):
                rungs.append(each)
        return rungs[::-1]
