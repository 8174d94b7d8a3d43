"""From the heads' scores and a budget to a pattern."""

import bisect
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import InputError
from ..models.families import head_width, kv_heads, native_windows, softmax_layers
from . import formats
from .pattern import Layers, Pattern, own_layers, share, whole_number
from .sizes import allocated_slots, read_size

DEFAULT_FULL = 0.25
UNITS = ("head", "layer")


@dataclass(frozen=True)
class Scores:
    """How much each KV head, [layer][head], needs full attention. Any budget takes the highest."""

    unit: str
    values: list[list[float]]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": formats.SCORES.version, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        formats.SCORES.check(data, {"unit", "values"})
        return cls(data["unit"], data["values"])

    @classmethod
    def read(cls, path: str | os.PathLike[str], config: Any, unit: str) -> Self:
        try:
            scores = cls.from_dict(json.loads(Path(path).read_bytes()))
            values = torch.tensor(scores.values, dtype=torch.float64)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot read the scores in {path}: {error}") from error
        if values.shape != (shape := (config.num_hidden_layers, kv_heads(config))) or not values.isfinite().all():
            raise InputError(f"{path} does not hold scores for this model's {shape[0]} layers of {shape[1]} KV heads")
        if scores.unit != unit:
            raise InputError(f"{path} was calibrated with unit {scores.unit!r}, not {unit!r}")
        return scores


def stored_dtype(config: Any) -> torch.dtype:
    """`save_pretrained` leaves only its name in a model's config."""
    return getattr(torch, str(config.dtype or "float32").removeprefix("torch."))


def _slot_bytes(config: Any) -> int:
    return 2 * head_width(config) * stored_dtype(config).itemsize


def seen_bytes(config: Any, layers: Layers, length: int) -> int:
    """The keys and values that the last of `length` tokens sees, in the model's dtype."""
    return _slot_bytes(config) * sum(len(heads) * rule.keys(length) for groups in layers for rule, heads in groups)


def kv_bytes(config: Any, pattern: Pattern | None, length: int) -> int:
    """What the cache allocates for one row of `length` tokens, in the model's dtype; unpatched without a pattern."""
    windows, heads = native_windows(config), kv_heads(config)
    if pattern is None:
        return seen_bytes(config, own_layers(windows, heads), length)
    return _slot_bytes(config) * allocated_slots(pattern.resolve(windows, heads), length)


class Budget:
    """At most a share `full` of the KV heads, or a cache of at most `kv_budget` at `kv_length` tokens."""

    def __init__(
        self, config: Any, start: Pattern, unit: str, full: float | None, kv_budget: Any, kv_length: int | None
    ) -> None:
        if unit not in UNITS:
            raise InputError(f"unit must be {' or '.join(UNITS)}, got {unit!r}")
        if (kv_budget is None) != (kv_length is None) or (kv_budget is not None and full is not None):
            raise InputError("give either full, or kv_budget together with kv_length")
        self.config, self.start, self.unit = config, start, unit
        self.layers = [layer for layer, own in enumerate(native_windows(config)) if not start.leaves_alone(own)]
        every = tuple(range(kv_heads(config)))
        groups = [every] if unit == "layer" else [(head,) for head in every]
        self.choices = [(layer, heads) for layer in self.layers for heads in groups]
        if kv_budget is None:
            full = share("full", DEFAULT_FULL if full is None else full)
            self.count = min(int(full * softmax_layers(config) * len(groups) + 1e-9), len(self.choices))
        else:
            self.count = self._affordable(kv_budget, whole_number("kv_length", kv_length, 1))

    def _affordable(self, budget: Any, length: int) -> int:
        if (limit := read_size(budget)) is None:
            if not re.fullmatch(r"\d*\.?\d+", str(budget).strip()) or float(budget) > 1:
                raise InputError(f"kv_budget must be a size such as 2GiB, or a share such as 0.3, got {budget!r}")
            limit = float(budget) * kv_bytes(self.config, None, length)
        # Layers with no window of their own cost most, so a count that fits with them first fits in any order.
        windows = native_windows(self.config)
        order = sorted(self.choices, key=lambda choice: -(windows[choice[0]] or length))

        def cost(count: int) -> int:
            return kv_bytes(self.config, self._pattern(order[:count]), length)

        if cost(0) > limit:
            raise InputError(f"kv_budget is {limit:,.0f} bytes, and the window alone takes {cost(0):,} at that length")
        return bisect.bisect_right(range(len(order) + 1), limit, key=cost) - 1

    @property
    def needs_scores(self) -> bool:
        return 0 < self.count < len(self.choices)

    def choose(self, scores: Scores | None) -> Pattern:
        values = scores.values if scores else None
        order = sorted(self.choices, key=lambda choice: -values[choice[0]][choice[1][0]] if values else 0)
        return self._pattern(order[: self.count])

    def _pattern(self, chosen: list[tuple[int, tuple[int, ...]]]) -> Pattern:
        full: dict[int, tuple[int, ...]] = {}
        for layer, heads in chosen:
            full[layer] = full.get(layer, ()) + heads
        return Pattern(self.start.window, self.start.sinks, full)
