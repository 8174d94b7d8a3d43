"""The report's pictures, as PNG bytes."""

import io
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .summary import Results, beyond_window


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def needle_maps(results: Results) -> bytes:
    """Accuracy by length and depth: before, after, their difference, and after with no needle."""
    lengths, depths = results["settings"]["lengths"], results["settings"]["depths"]

    def grid(records: list[dict[str, Any]], value: Any = lambda record: record["correct"]) -> np.ndarray:
        cells = [[[value(r) for r in records if (r["length"], r["depth"]) == (n, d)] for n in lengths] for d in depths]
        return np.array([[100.0 * mean(cell) for cell in row] for row in cells])

    before, after = grid(results["before"]["needle"]), grid(results["after"]["needle"])
    within = grid(results["after"]["needle"], lambda record: not beyond_window(results, record)) > 50
    edge = len(depths) - within.sum(0) - 0.5
    panels = {
        "Before (%)": before,
        "After (%)": after,
        "Difference (points)": after - before,
        "After, no needle (%)": grid(results["after"]["control"]),
    }
    figure = Figure(figsize=(4 * (0.9 + 0.45 * max(len(lengths), 4)), 3.3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 4, sharey=True), panels.items(), strict=True):
        signed = title.startswith("Difference")
        axes.imshow(values, cmap="RdBu" if signed else "YlGnBu", vmin=-100 * signed, vmax=100, aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            label = f"{value:+.0f}" if signed and round(value) else f"{abs(value):.0f}"
            axes.text(column, row, label, ha="center", va="center", color="white" if abs(value) > 55 else "black")
        axes.stairs(edge, np.arange(len(lengths) + 1) - 0.5, baseline=None, color="#f57c00", linewidth=2.5)
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(title=title, xlabel="Length in tokens")
    figure.axes[0].set_ylabel("Needle depth")
    return _png(figure)


def head_map(results: Results) -> bytes:
    full = np.zeros((results["model"]["kv_heads"], results["model"]["layers"]))
    for layer, heads in results["pattern"]["full_heads"].items():
        full[heads, int(layer)] = 1
    figure = Figure(figsize=(10.8, 0.9 + min(0.25 * len(full), 4)), layout="constrained")
    axes = figure.subplots()
    x, y = (np.arange(size + 1) - 0.5 for size in full.shape[::-1])
    axes.pcolormesh(x, y, full, cmap=ListedColormap(["#e3e8ee", "#1d3f8f"]), vmin=0, vmax=1, edgecolors="white")
    axes.set(xlabel="Layer", ylabel="KV head")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return _png(figure)
