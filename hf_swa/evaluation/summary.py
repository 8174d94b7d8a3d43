"""From the measurements in `results.json` to the sentences and tables that people read."""

from statistics import mean
from typing import Any

FORMAT_VERSION = 1
OWN_SAMPLES = "the unpatched model's own samples"
SIDES = ("before", "after")
USABLE = 0.2  # if the unpatched model beats its control by less, it cannot do the task, and no loss can be measured
Results = dict[str, Any]


def beyond_window(results: Results, record: dict[str, Any]) -> bool:
    return bool(record["distance"] >= results["pattern"]["window"])


def summarize(results: Results) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for side in SIDES:
        measured = results[side]
        far = [record for record in measured["needle"] if beyond_window(results, record)]
        near = [record for record in measured["needle"] if not beyond_window(results, record)]
        summary[side] = {
            "needle_beyond_window": _mean(far, "correct"),
            "needle_log_prob_beyond_window": _mean(far, "log_prob"),
            "needle_within_window": _mean(near, "correct"),
            "no_needle_control": _mean(measured["control"], "correct"),
            "perplexity": measured["perplexity"]["value"],
            "kv_bytes": measured["kv_bytes"],
        }
        summary["questions_beyond_window"] = len(far)
    before, after = (summary[side]["needle_beyond_window"] for side in SIDES)
    usable = before is not None and before - (summary["before"]["no_needle_control"] or 0) >= USABLE
    summary["retained"] = after / before if usable else None
    return summary


def verdict(results: Results) -> list[str]:
    summary, pattern, shape = results["summary"], results["pattern"], results["model"]
    before, after = (summary[side] for side in SIDES)
    full, heads = sum(map(len, pattern["full_heads"].values())), shape["layers"] * shape["kv_heads"]
    lines = [f"Window {pattern['window']}, {pattern['sinks']} sinks; {full} of {heads} KV heads keep full attention."]
    if not summary["questions_beyond_window"]:
        lines.append("No needle lay beyond the window, so the grid says nothing about what is lost.")
    elif summary["retained"] is None:
        lines.append(
            f"The unpatched model scores {before['needle_beyond_window']:.0%} beyond the window and "
            f"{before['no_needle_control']:.0%} with no needle, so the grid cannot show what the patch loses."
        )
    else:
        lines.append(
            f"Beyond the window it keeps {summary['retained']:.0%} of the unpatched model's needle accuracy "
            f"({summary['questions_beyond_window']} questions)."
        )
    lines.append(
        f"At {results['settings']['lengths'][-1]:,} tokens the KV cache takes "
        f"{after['kv_bytes'] / before['kv_bytes']:.0%} of the memory. "
        f"Perplexity on {results['settings']['text']} changes by {after['perplexity'] / before['perplexity'] - 1:+.1%}."
    )
    if results["settings"]["text"] == OWN_SAMPLES:
        lines.append("Real documents lean more on distant text, so expect a larger change on them; --data measures it.")
    for task, values in results["after"]["tasks"].items():
        if values["samples"] and not values["longer_than_window"]:
            lines.append(f"Every sample of {task} fits in the window, so it says nothing about the window.")
        if cut := values["longer_than_max_length"]:
            lines.append(f"{cut} samples of {task} were cut or split at {values['max_length']:,} tokens, in both runs.")
    return lines


def table(results: Results) -> list[tuple[str, str, str]]:
    """Rows of (measure, before, after)."""
    before, after = (results["summary"][side] for side in SIDES)
    rows = [
        (label, form.format(before[key]), form.format(after[key]))
        for label, key, form in (
            ("Needle accuracy beyond the window", "needle_beyond_window", "{:.1%}"),
            ("Answer log-probability beyond the window", "needle_log_prob_beyond_window", "{:.2f}"),
            ("Needle accuracy within the window", "needle_within_window", "{:.1%}"),
            ("Accuracy with no needle (control)", "no_needle_control", "{:.1%}"),
            ("Perplexity past the window", "perplexity", "{:.2f}"),
        )
        if before[key] is not None
    ]
    longest = results["settings"]["lengths"][-1]
    rows.append((f"KV cache at {longest:,} tokens", _size(before["kv_bytes"]), _size(after["kv_bytes"])))
    for task, values in results["after"]["tasks"].items():
        share = f" ({values['longer_than_window']} of {values['samples']} past the window)" if values["samples"] else ""
        for name, metric in values["metrics"].items():
            rows.append(
                (f"{task} {name}{share}", _score(results["before"]["tasks"][task]["metrics"][name]), _score(metric))
            )
    return rows


def as_text(results: Results) -> str:
    rows = [("", "Before", "After"), *table(results)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [f"{label:<{widths[0]}}  {a:>{widths[1]}}  {b:>{widths[2]}}" for label, a, b in rows]
    return "\n".join([*verdict(results), "", *lines])


def _mean(records: list[dict[str, Any]], key: str) -> float | None:
    return float(mean(record[key] for record in records)) if records else None


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _score(metric: dict[str, Any]) -> str:
    return f"{metric['value']:.4g}" + ("" if metric["stderr"] is None else f" ± {metric['stderr']:.2g}")
