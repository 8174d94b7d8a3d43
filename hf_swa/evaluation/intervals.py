"""Means with their 95% intervals."""

import math
from collections.abc import Sequence
from statistics import stdev
from typing import Any

from scipy.special import stdtrit

Record = dict[str, Any]


def mean_interval(groups: list[list[float]], is_share: bool = False) -> Record | None:
    """The mean with its 95% t interval. The values in a group are not independent, so each group counts once."""
    return pooled_interval([(sum(values), len(values)) for values in groups], is_share)


def pooled_interval(groups: Sequence[tuple[float, int]], is_share: bool = False, digits: int = 4) -> Record | None:
    """The same, from each group's sum and size."""
    if not groups:
        return None
    count, size = len(groups), sum(n for _, n in groups)
    centre = sum(total for total, _ in groups) / size
    if count < 2:
        return {"mean": round(centre, digits), "margin": None}
    spread = stdev((total - centre * n) * count / size for total, n in groups)
    margin = float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count)
    return {"mean": round(centre, digits), "margin": round(max(margin, is_share * least_margin(size)), digits)}


def least_margin(count: int) -> float:
    """Answers that all agree have no spread, and still leave room for a share of others that were never drawn."""
    return 1 - 0.05 ** (1 / count)


def sign(found: Record | None) -> int:
    """1 or -1 for a change whose interval excludes zero, and otherwise 0."""
    is_clear = found and found["margin"] is not None and abs(found["mean"]) > found["margin"]
    return int(math.copysign(1, found["mean"])) if found and is_clear else 0


def with_margin(value: Record | None, form: str, scale: float = 1) -> str:
    if value is None:
        return ""
    margin = "" if value["margin"] is None else f" ± {value['margin'] * scale:{form.lstrip('+')}}"
    return f"{value['mean'] * scale:{form}}{margin}"
