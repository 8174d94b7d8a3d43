"""From the heads' scores and a budget to a pattern."""

import bisect
import json
import math
import os
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..errors import InputError
from . import formats
from .pattern import Pattern, Rule, share, whole_number
from .sizes import KVShape, grown, read_size

DEFAULT_FULL = 0.25
UNITS = ("head", "layer")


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
        try:
            scores = cls.from_dict(json.loads(Path(path).read_bytes()))
            widths = [sum(map(math.isfinite, row)) for row in scores.values]
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot read the scores in {path}: {error}") from error
        layers, heads = len(kv.layers), max(kv.heads)
        if not widths == list(map(len, scores.values)) == [heads] * layers:
            raise InputError(f"{path} does not hold scores for this model's {layers} layers of {heads} KV heads")
        if scores.unit != unit:
            raise InputError(f"{path} was calibrated with unit {scores.unit!r}, not {unit!r}")
        return scores


class Choice(NamedTuple):
    """KV heads that stay full or become windowed together."""

    layer: int
    heads: tuple[int, ...]


class Budget:
    """At most a share `full` of the KV heads, or a cache of at most `kv_budget` at `kv_length` tokens."""

    def __init__(
        self, kv: KVShape, start: Pattern, unit: str, full: float | None, kv_budget: Any, kv_length: int | None
    ) -> None:
        if unit not in UNITS:
            raise InputError(f"unit must be {' or '.join(UNITS)}, got {unit!r}")
        if (kv_budget is None) != (kv_length is None) or (kv_budget is not None and full is not None):
            raise InputError("give either full, or kv_budget together with kv_length")
        self.kv, self.start, self.unit, self.limit = kv, start, unit, 0.0
        every = [
            Choice(layer, tuple(range(first, count if unit == "layer" else first + 1)))
            for layer, count in enumerate(kv.heads)
            for first in range(min(count, 1) if unit == "layer" else count)
        ]
        self.choices = [choice for choice in every if not start.leaves_alone(kv.layers[choice.layer].window)]
        if kv_budget is None:
            full = share("full", DEFAULT_FULL if full is None else full)
            self.count = min(int(full * len(every) + 1e-9), len(self.choices))
        else:
            self.length = whole_number("kv_length", kv_length, 1)
            self.limit = self._read_limit(kv_budget)
            dearest = sorted(self.choices, key=self._price, reverse=True)  # so this count fits in any order
            self.count = bisect.bisect(range(len(dearest) + 1), self.limit, key=lambda n: self._cost(dearest[:n])) - 1

    def _read_limit(self, budget: Any) -> float:
        if (limit := read_size(budget)) is None:
            if not re.fullmatch(r"\d*\.?\d+", str(budget).strip()) or float(budget) > 1:
                raise InputError(f"kv_budget must be a size such as 2GiB, or a share such as 0.3, got {budget!r}")
            limit = float(budget) * self.kv.allocated(None, self.length)
        if (least := self._cost([])) > limit:
            raise InputError(f"kv_budget is {limit:,.0f} bytes, and the window alone takes {least:,} at that length")
        return limit

    def _price(self, choice: Choice) -> int:
        """In proportion to the bytes that it adds to the window's."""
        tokens, own = grown(self.length), Rule(self.kv.layers[choice.layer].window)
        more = own.keys(tokens) - Rule(self.start.window, self.start.sinks).keys(tokens)
        return more * len(choice.heads) * self.kv.layers[choice.layer].key_width

    def _cost(self, chosen: list[Choice]) -> int:
        return self.kv.allocated(self._pattern(chosen), self.length)

    @property
    def needs_scores(self) -> bool:
        if self.limit and self.count == 0:  # a cheaper head may fit where the dearest does not
            return self._cost([min(self.choices, key=self._price)]) <= self.limit
        return 0 < self.count < len(self.choices)

    def choose(self, scores: Scores | None) -> Pattern:
        order = sorted(self.choices, key=lambda each: -scores.values[each.layer][each.heads[0]] if scores else 0)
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
