"""The report's pictures, as PNG bytes."""

import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, PercentFormatter

from .intervals import Record, sign
from .keeping import PERPLEXITY, PROMPTS, name_of
from .results import Results, average, beyond_window, change, lengths_of, paired, select, sides
from .rivals import Standing
from .summary import labels, missing

Cell = tuple[float, str] | str  # a value with its label, or the reason that there is none


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def needle_maps(results: Results, task: str, index: int) -> bytes:
    """Length by depth, for side `index` of the results: before, after and their difference."""
    lengths, before, side = lengths_of(results, task), results["before"], sides(results)[index]
    own = select(side["needle"], task=task)
    depths: list[Any] = [None] if own and own[0]["depth"] is None else results["settings"]["depths"]
    pairs, names = paired(before, side, task), labels(results)
    width, height = (0.62 * max(len(lengths), 4) + 0.3) * (3 if index else 1) + 1, 0.56 * len(depths) + 2.1
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.95 / width, "right": 1 - 0.1 / width, "top": 1 - 0.3 / height, "bottom": 0.5 / height}
    spacing = {"wspace": 0.06, "hspace": 1.6 / (height - 1.2)}
    grid = figure.subplots(2, 3 if index else 1, sharey=True, squeeze=False, gridspec_kw=margins | spacing)
    floor = min(average(select(before["control"], task=task), "log_prob") or 0, -12)  # what a guess scores
    # Each row of maps: its key, its name, a factor, the digits shown, and the colour scales of scores and of changes.
    kinds = ("log_prob", "log P", 1, 1, (floor, 0), -floor / 2), ("correct", "accuracy %", 100, 0, (0, 100), 100)
    for row, (key, title, factor, digits, limits, most) in zip(grid, kinds, strict=True):

        def score(of: Record, kind: str, length: int, **depth: float | None) -> Cell:
            value = average(select(of[kind], task=task, length=length, **depth), key)  # noqa: B023
            return missing(of, length) if value is None else (value * factor, f"{value * factor:.{digits}f}")  # noqa: B023

        def difference(length: int, depth: float | None) -> Cell:
            if (found := change(select(pairs, length=length, depth=depth), key)) is None:  # noqa: B023
                return ""
            clear = bool(sign(found))
            return found["mean"] * factor, f"{found['mean'] * factor:+z.{digits}f}" + "*" * clear  # noqa: B023

        for axes, of, name in zip(row, (before, side), (names[0], names[index]), strict=False):
            cells = [[score(of, "needle", n, depth=depth) for n in lengths] for depth in depths]
            _heat_map(axes, [*cells, [score(of, "control", n) for n in lengths]], "YlGnBu", *limits)
            axes.set_title(f"{name[-28:]}: {title}", fontsize=10, parse_math=False)
        if index:
            cells = [[difference(n, depth) for n in lengths] for depth in depths]
            _heat_map(row[2], [*cells, [""] * len(lengths)], "RdBu", -most, most)
            row[2].set_title(f"Difference: {title}", fontsize=10)
        for axes in row:
            axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths], fontsize=9)
            if side["pattern"] and depths[0] is not None:
                _window_edge(
                    axes, lengths, depths, lambda n, d: [beyond_window(side, r) for r in select(own, length=n, depth=d)]
                )
        row[0].set_yticks(
            range(len(depths) + 1), [*("spread" if d is None else f"{d:.0%}" for d in depths), "no needle"], fontsize=9
        )
    figure.supxlabel("Length in tokens; rows are the needle's depth", fontsize=9, y=0.02 / height)
    return _png(figure)


def _heat_map(axes: Axes, cells: list[list[Cell]], colours: str, low: float, high: float) -> None:
    values = np.array([[np.nan if isinstance(cell, str) else cell[0] for cell in row] for row in cells])
    image = axes.imshow(values, cmap=colours, vmin=low, vmax=high, aspect="auto")
    axes.axhline(len(cells) - 1.5, color="white", linewidth=3)
    for (row, column), value in np.ndenumerate(values):
        cell, dark = cells[row][column], sum(image.cmap(image.norm(value))[:3]) < 1.45
        if isinstance(cell, str):
            axes.text(column, row, cell.replace(" ", "\n", 1), ha="center", va="center", fontsize=6, color="#667")
        else:
            axes.text(column, row, cell[1], ha="center", va="center", fontsize=9, color="white" if dark else "black")


def _window_edge(
    axes: Axes, lengths: list[int], depths: list[float], beyond: Callable[[int, float], list[bool]]
) -> None:
    cells = [[beyond(length, depth) for depth in depths] for length in lengths]
    edge = [sum(2 * sum(cell) >= len(cell) for cell in column) - 0.5 if all(column) else np.nan for column in cells]
    axes.stairs(edge, np.arange(len(lengths) + 1) - 0.5, baseline=None, color="#f57c00", linewidth=2.5, zorder=3)


def head_map(side: Record) -> bytes:
    full = np.zeros((side["shape"]["kv_heads"], side["shape"]["layers"]))
    for layer, heads in side["pattern"]["full_heads"].items():
        full[heads, int(layer)] = 1
    for layer, count in enumerate(side["shape"].get("stored_heads", ())):
        full[count:, layer] = np.nan
    figure = Figure(figsize=(9.4, 0.9 + min(0.25 * len(full), 4)), layout="constrained")
    axes = figure.subplots()
    x, y = (np.arange(size + 1) - 0.5 for size in full.shape[::-1])
    axes.pcolormesh(x, y, full, cmap=ListedColormap(["#e3e8ee", "#1d3f8f"]), vmin=0, vmax=1, edgecolors="white")
    axes.set(xlabel="Layer", ylabel="KV head")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return _png(figure)


class Point(NamedTuple):
    """A model in a picture of quality against bytes."""

    name: str  # for the legend; empty for one of many candidates
    kind: str  # "original", "rival" or "variant"
    share: float  # of the original's cache
    value: float  # a share too
    margin: float | None = None


def quality_against_bytes(panels: Mapping[str, Sequence[Point]], length: int, bar: float | None = None) -> bytes:
    """A panel for each measure, under its title. A line joins the original and its rivals, and one marks `bar`."""
    figure = Figure(figsize=(9.4, 3.6), layout="constrained")
    marks = {"original": itertools.cycle("o"), "rival": itertools.cycle("s^")}
    colours = itertools.cycle(["#1d3f8f", "#f57c00", "#2e7d32", "#c2185b", "#00838f", "#6a1b9a"])
    styles: dict[str, dict[str, Any]] = {"": {"marker": ".", "color": "#8fa8dc"}}
    handles = {}
    row = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
    for axes, (title, points) in zip(row, panels.items(), strict=True):
        plain = sorted((point.share, point.value) for point in points if point.kind != "variant")
        axes.plot([x for x, _ in plain], [y for _, y in plain], color="#9aa5b1", linestyle=":")
        for name, kind, share, value, margin in points:
            if name not in styles:
                is_plain = kind in marks
                look = (next(marks[kind]), "#5f6b78") if is_plain else ("D", next(colours))
                styles[name] = {"marker": look[0], "color": look[1], "zorder": 3 + (not is_plain)}
            handles[name] = axes.errorbar(share, value, margin, linestyle="", elinewidth=1, **styles[name])[0]
        if bar:
            axes.axhline(bar, color="#c62828", linestyle="--", linewidth=1)
        axes.set_title(title, fontsize=10, loc="left", parse_math=False)
        axes.set_xlabel(f"KV cache at {length:,} tokens", fontsize=9)
        if axes.get_ylim()[1] > 1.03 and max(point.value for point in points) <= 1:
            axes.set_ylim(top=1.03)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    row[0].set_xlim(left=0)
    names = [name or "other candidates" for name in handles]
    across = 4 if max(map(len, names)) < 24 else 2
    legend = figure.legend(handles.values(), names, loc="outside lower center", ncols=across, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _png(figure)


def rival_picture(every: Sequence[Standing]) -> bytes:
    """Each measure that there is, for the `standings` of a report."""
    measures: dict[str, list[Record | None]] = {
        "Change in perplexity (lower is better)": [each.perplexity_change for each in every],
        "Accuracy beyond the window": [each.accuracy() for each in every],
        "Your prompts: same likeliest token": [each.top1 for each in every],
    }
    panels = {
        title: [
            Point(each.name, each.kind, each.share, found["mean"], found["margin"])
            for each, found in zip(every, values, strict=True)
            if found
        ]
        for title, values in measures.items()
        if any(values)
    }
    return quality_against_bytes(panels, every[0].length)


def search_picture(search: Record) -> bytes:
    """Every candidate on the search's own data. The plain caches, the finalists and those confirmed have names."""
    confirmed = {name_of(each) for each in search["confirmations"]}
    titles = {PERPLEXITY: "Kept on perplexity", PROMPTS: "Kept on your prompts"}
    panels: dict[str, list[Point]] = {}
    for each in search["candidates"]:
        name, share, lowest = name_of(each), each["bytes"] / search["whole_bytes"], dict[str, float]()
        for measure, kept in each["kept"].items():
            title = titles.get(measure, "Kept on the worst task measured")
            lowest[title] = min(lowest.get(title, kept), kept)
        kind = "rival" if each["plain"] and not each["trained"] else "variant"
        shown = name if each["plain"] or each["trained"] or name in confirmed else ""
        for title, kept in lowest.items():
            panels.setdefault(title, [Point("original", "original", 1, 1)]).append(Point(shown, kind, share, kept))
    return quality_against_bytes(panels, search["length"], search["keep"])


def perplexity_curves(curves: dict[str, list[Record]]) -> bytes:
    figure = Figure(figsize=(9.4, 3.4), layout="constrained")
    axes = figure.subplots()
    lines = [
        axes.plot([p["position"] for p in points], [p["perplexity"] for p in points], marker=".")[0]
        for points in curves.values()
    ]
    for text in axes.legend(lines, list(curves), frameon=False).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="Position in the text", ylabel="Perplexity", yscale="log", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
    axes.grid(alpha=0.3)
    return _png(figure)
