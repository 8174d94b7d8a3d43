"""Write the tables and the plot of docs/quality.md from the stored results."""

import json
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from . import pages

MAIN = ("SmolLM2-135M-Instruct", "2048 tokens")
ORDER = [
    "unpatched",
    "calibrate + LoRA",
    "calibrate alone",
    "DuoAttention's loss",
    "alternating layers",
    "window + sinks",
]
STYLES = ["k*", "o-", "s--", "^:", "D", "X"]


def main() -> None:
    rows = json.loads((pages.RESULTS / "quality.json").read_text())
    rows.sort(key=lambda row: (row["base"], row["task"], ORDER.index(row["method"]), -row["full"]))
    unpatched = {(row["base"], row["task"]): row for row in rows if row["method"] == "unpatched"}

    def ratio(row: dict[str, Any], key: str) -> float:
        return row[key] / unpatched[row["base"], row["task"]][key]

    def cells(row: dict[str, Any]) -> list[str]:
        perplexity = f"{row['perplexity']:.2f} ({ratio(row, 'perplexity') - 1:+.1%})" if "perplexity" in row else ""
        shares = row["full"], row["kv"], row["correct"], ratio(row, "correct")
        return [row["method"], *(f"{value:.1%}" for value in shares), f"{row['log_prob']:.2f}", perplexity]

    header = ["Method", "Full heads", "KV memory", "Exact", "Of unpatched", "log P", "Perplexity"]
    main_rows = [row for row in rows if (row["base"], row["task"]) == MAIN]
    pages.fill("quality.md", "main", pages.markdown(header, [cells(row) for row in main_rows]))
    others = [row for row in rows if row not in main_rows and row["task"] != "LAMBADA"]
    table = [[row["base"], row["task"], str(row["questions"]), *cells(row)] for row in others]
    pages.fill("quality.md", "others", pages.markdown(["Model", "Length", "Questions", *header], table))
    table = [
        [r["base"], r["method"], f"{r['full']:.1%}", f"{r['correct']:.2%}"] for r in rows if r["task"] == "LAMBADA"
    ]
    pages.fill("quality.md", "lambada", pages.markdown(["Model", "Method", "Full heads", "Accuracy"], table))

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for method, style in zip(ORDER, STYLES, strict=True):
        points = [(row["kv"], ratio(row, "correct")) for row in main_rows if row["method"] == method]
        axes.plot(*zip(*points, strict=True), style, label=method, markersize=8)
    axes.set(
        xlabel="KV memory at 2,048 tokens, of the unpatched model's",
        ylabel="Retrieval beyond the window,\nof the unpatched model's",
    )
    axes.set(title=f"{MAIN[0]}, window 128", xlim=(0, 1.04))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(pages.DOCS / "retrieval.png", dpi=110)


if __name__ == "__main__":
    main()
