"""From the heads' scores and a budget to a pattern."""

import bisect
import json
import math
import os
import re
import statistics
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..errors import InputError
from . import formats
from .layers import all_full, resolve
from .pattern import Pattern, Rule, share, whole_number
from .rounding import read_kv_dtype
from .score_table import read_table
from .sizes import KVShape, grown, read_size

DEFAULT_FULL = 0.25
UNITS = ("head", "layer")
# A budget gives up bits until this share of the heads is full. 8 bits cost next to nothing; 4 cost exact recall.
ENOUGH = {None: 3 / 4, "int8": 1 / 3, "int4": 1.0}


@dataclass(frozen=True)
class Scores:
    """How much each KV head, [layer][head], needs full attention. Any budget takes the highest.

    Every row is as long as the layer with the most heads needs.
    """

    unit: str
    values: list[list[float]]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": formats.SCORES.version, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        formats.SCORES.check(data, {"unit", "values"})
        return cls(data["unit"], data["values"])

    @classmethod
    def read(cls, path: str | os.PathLike[str], kv: KVShape, unit: str) -> Self:
        """Ours, or a table of another project's, where a layer's score is the mean of its heads'."""
        try:
            data = Path(path).read_bytes()
            text = data.decode(json.detect_encoding(data))
            if not text.lstrip().startswith("{"):
                rows = read_table(text, kv)
                return cls(unit, [[statistics.fmean(row)] * len(row) for row in rows] if unit == "layer" else rows)
            scores = cls.from_dict(json.loads(text))
            widths = [sum(map(math.isfinite, row)) for row in scores.values]
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot read the scores in {path}: {error}") from error
        layers, heads = len(kv.layers), max(kv.heads)
        if not widths == list(map(len, scores.values)) == [heads] * layers:
            raise InputError(f"{path} does not hold scores for this model's {layers} layers of {heads} KV heads")
        if scores.unit != unit:
            raise InputError(f"{path} was calibrated with unit {scores.unit!r}, not {unit!r}")
        return scores


def read_limit(budget: Any, whole: int) -> float:
    """The bytes of a `kv_budget`, where the unpatched cache takes `whole`."""
    if (limit := read_size(budget)) is None:
        if not re.fullmatch(r"\d*\.?\d+", str(budget).strip()) or float(budget) > 1:
            raise InputError(f"kv_budget must be a size such as 2GiB, or a share such as 0.3, got {budget!r}")
        limit = float(budget) * whole
    return limit


class Choice(NamedTuple):
    """KV heads that stay full or become windowed together."""

    layer: int
    heads: tuple[int, ...]


class Budget:
    """At most a share `full` of the KV heads, or a cache of at most `kv_budget` at `kv_length` tokens.

    `start` gets the `kv_dtype`, where "none" is exact. If neither has one, a `kv_budget` chooses it.
    """

    def __init__(
        self,
        kv: KVShape,
        start: Pattern,
        unit: str,
        full: float | None,
        kv_budget: Any,
        kv_length: int | None,
        kv_dtype: str | None = None,
    ) -> None:
        if unit not in UNITS:
            raise InputError(f"unit must be {' or '.join(UNITS)}, got {unit!r}")
        if (kv_budget is None) != (kv_length is None) or (kv_budget is not None and full is not None):
            raise InputError("give either full, or kv_budget together with kv_length")
        self.kv, self.unit, self.limit = kv, unit, 0.0
        self.start = start if kv_dtype is None else replace(start, kv_dtype=read_kv_dtype(kv_dtype))
        resolve(all_full(self.start, kv.layers), kv.layers)
        every = [
            Choice(layer, tuple(range(first, count if unit == "layer" else first + 1)))
            for layer, count in enumerate(kv.heads)
            for first in range(min(count, 1) if unit == "layer" else count)
        ]
        self.choices = [choice for choice in every if not start.leaves_alone(kv.layers[choice.layer].window)]
        self.free: list[Choice] = []  # rounded, these take no more than their window would
        if kv_budget is None:
            full = share("full", DEFAULT_FULL if full is None else full)
            self.count = min(int(full * len(every) + 1e-9), len(self.choices))
            return
        self.length = whole_number("kv_length", kv_length, 1)
        self.limit = read_limit(kv_budget, kv.allocated(None, self.length))
        self._fit(self.start.kv_dtype if kv_dtype or start.kv_dtype else self._best_dtype())
        if self.count < 0:
            least = self._cost(self.free)
            raise InputError(
                f"kv_budget is {self.limit:,.0f} bytes, and the window alone takes {least:,} at that length"
            )

    def _fit(self, kv_dtype: str | None) -> int:
        """Take this format, and count the choices that fit in any order. Negative if nothing does."""
        self.start = replace(self.start, kv_dtype=kv_dtype)
        self.free = [choice for choice in self.choices if self._price(choice) <= 0]
        order = self.free + sorted(self.choices, key=self._price, reverse=True)[: len(self.choices) - len(self.free)]
        counts = range(len(self.free), len(order) + 1)
        fitting = bisect.bisect(counts, self.limit, key=lambda n: self._cost(order[:n]))
        self.count = counts[fitting - 1] if fitting else -1
        return self.count

    def _best_dtype(self) -> str | None:
        """The most bits that leave enough heads full; failing that, the most that leave as many as the fewest bits."""
        takes_int4 = all(self.kv.layers[choice.layer].takes_int4 for choice in self.choices)
        counts = {name: self._fit(name) for name in ENOUGH if takes_int4 or name != "int4"}
        most = max(counts.values())
        return next(name for name, count in counts.items() if count >= min(ENOUGH[name] * len(self.choices), most))

    def _price(self, choice: Choice) -> int:
        """About the bytes that it adds to the window's."""
        kv, tokens, start = self.kv, grown(self.length), self.start
        layer, heads = kv.layers[choice.layer].patched, len(choice.heads)
        full = Rule(layer.window).keys(tokens) * kv.token_bytes(layer, heads, start.kv_dtype)
        return full - Rule(start.window, start.sinks).keys(tokens) * kv.token_bytes(layer, heads, None)

    def _cost(self, chosen: list[Choice]) -> int:
        return self.kv.allocated(self._pattern(chosen), self.length)

    @property
    def needs_scores(self) -> bool:
        paid = [choice for choice in self.choices if choice not in self.free]
        if self.limit and paid and self.count == len(self.free):  # a cheaper head may fit where the dearest does not
            return self._cost([*self.free, min(paid, key=self._price)]) <= self.limit
        return 0 < self.count < len(self.choices)

    def _ranking(self, scores: Scores | None) -> list[Choice]:
        return sorted(self.choices, key=lambda each: -scores.values[each.layer][each.heads[0]] if scores else 0)

    def ladder(self, scores: Scores | None) -> list[Pattern]:
        """With ever more of the ranking full, from none to all."""
        order = self._ranking(scores)
        return [self._pattern(order[:count]) for count in range(len(order) + 1)]

    def choose(self, scores: Scores | None) -> Pattern:
        order = self._ranking(scores)
        order.sort(key=lambda each: each not in self.free)
        chosen = order[: self.count]
        if self.limit and len(set(map(self._price, order))) > 1:  # what the cheaper ones left over goes to the next
            for choice in order[self.count :]:
                chosen += [choice] * (self._cost([*chosen, choice]) <= self.limit)
        return self._pattern(chosen)

    def _pattern(self, chosen: list[Choice]) -> Pattern:
        full: dict[int, tuple[int, ...]] = {}
        for layer, heads in chosen:
            full[layer] = full.get(layer, ()) + heads
        return replace(self.start, full_heads=full)
