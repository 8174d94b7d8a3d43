"""Run `hf-swa eval` on a converted checkpoint and three baselines, and draw docs/quality.md from the results."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import hf_swa
from hf_swa.evaluation.results import (
    Results,
    beyond_window,
    change,
    interval,
    longest,
    paired,
    perplexity_change,
    read_results,
    select,
    sides,
)
from hf_swa.evaluation.verdict import with_margin
from hf_swa.hub.safe_results import safe_results

from . import pages

METHODS = ("Unpatched", "Window + sinks", "Chosen heads, no training", "Chosen heads + LoRA (convert)")
TASK = "multikey"


def measure(checkpoint: Path, text: Path, base: str, out: Path, **sizes: Any) -> Results:
    """The sides are in the order of `METHODS`."""
    pattern = hf_swa.Pattern.read(checkpoint / "pattern.json")
    window = {"window": pattern.window, "sinks": pattern.sinks, "stream_length": 2 * (pattern.window + pattern.sinks)}
    variants = [pattern, checkpoint]
    return hf_swa.evaluate(base, out=out, variants=variants, data=text, needle_tasks=TASK, **window, **sizes)


def figures(results: Results) -> list[dict[str, Any]]:
    """For each side, at the longest length, on the needles beyond the window."""
    before, length, rows = results["before"], longest(results), []
    for side in sides(results):
        pairs = select(paired(before, side, TASK), length=length)
        far = [pair for pair in pairs if beyond_window(results["after"], pair)]
        rows.append(
            {
                "questions": len(far),
                "memory": side["kv_bytes"] / before["kv_bytes"],
                "accuracy": interval(far, lambda record: record["correct"], is_share=True),
                "accuracy_change": change(far, "correct"),
                "log_prob_change": change(far, "log_prob"),
                "perplexity": side["perplexity"]["value"],
                "perplexity_change": math.expm1(perplexity_change(before, side)["mean"]),
            }
        )
    return rows


def table(results: Results, rows: list[dict[str, Any]], made: dict[str, Any]) -> str:
    """`made` has the settings of the conversion."""
    pattern, settings = hf_swa.Pattern.from_dict(results["variants"][-1]["pattern"]), results["settings"]
    heading = (
        f"{results['model']['name']} in {settings['dtype']}, with window {pattern.window} and {pattern.sinks} sinks. "
        f"The conversion keeps {pattern.num_full_heads} of {sum(results['after']['shape']['stored_heads'])} KV heads "
        f"full, after {made['calibration_steps']} steps of calibration and {made['training_steps']} of training.\n"
        f"At {longest(results):,} tokens, with {rows[0]['questions']} questions beyond the window in "
        f"{settings['samples']} texts ({results['environment']['hardware']}):"
    )
    cells = [
        [
            method,
            f"{row['memory']:.0%}",
            f"{row['accuracy']['mean']:.0%}",
            with_margin(row["accuracy_change"], "+.0f", 100) * bool(index),
            with_margin(row["log_prob_change"], "+.2f") * bool(index),
            f"{row['perplexity']:.2f}" + f" ({row['perplexity_change']:+.1%})" * bool(index),
        ]
        for index, (method, row) in enumerate(zip(METHODS, rows, strict=True))
    ]
    header = ["Method", "KV memory", "Accuracy", "Change in points", "Change in log P", "Perplexity"]
    return f"{heading}\n\n{pages.markdown(header, cells)}"


def picture(results: Results, rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9.4, 2.6), layout="constrained")
    panels = {
        "KV memory": ([row["memory"] for row in rows], "{:.0%}"),
        "Accuracy beyond the window": ([row["accuracy"]["mean"] for row in rows], "{:.0%}"),
        "Perplexity": ([row["perplexity"] for row in rows], "{:.1f}"),
    }
    for axes, (title, (values, form)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(METHODS, values, color=["#9aa5b1"] * 3 + ["#1d3f8f"]), fmt=form, padding=3)
        axes.set(xticks=[], xlim=(0, 1.25 * max(values) or 1), ylim=(len(METHODS) - 0.5, -0.5))
        axes.set_title(title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    window, name = results["pattern"]["window"], results["model"]["name"].split("/")[-1]
    about = f"{name}, window {window}, {longest(results):,} tokens, {rows[0]['questions']} questions"
    figure.supxlabel(about, fontsize=9)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder of an `hf-swa convert`")
    parser.add_argument("text", type=Path, help="prose that the conversion has not seen")
    parser.add_argument("--out", type=Path, required=True, help="for `hf-swa eval`; the same folder resumes")
    parser.add_argument("--base", help="the model that was converted, if it is not on the Hub")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=24)
    given = parser.parse_args(argv)
    made = read_results(given.checkpoint)
    sizes = {"lengths": [given.length], "samples": given.samples}
    results = safe_results(
        measure(given.checkpoint, given.text, given.base or made["model"]["name"], given.out, **sizes)
    )
    (pages.RESULTS / "quality.json").write_text(json.dumps(results) + "\n")
    rows = figures(results)
    pages.fill("quality.md", "main", text := table(results, rows, made["settings"]))
    picture(results, rows).savefig(pages.DOCS / "retrieval.png", dpi=110)
    print(text)


if __name__ == "__main__":
    main()
