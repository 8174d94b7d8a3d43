"""From the results to the sentences and tables that people read, in the terminal, the report and the card."""

from typing import NamedTuple

from ..text import columns, size
from .results import OWN_SAMPLES, RULER, Record, Results, average, select, variants

COSTS = {
    "first_token_seconds": ("First token", lambda x: f"{x:.2f} s" if x >= 1 else f"{x * 1000:.3g} ms"),
    "tokens_per_second": ("Decode", "{:,.1f} tokens/s".format),
    "kv_bytes": ("KV cache", size),
    "peak_bytes": ("Peak memory over weights", size),
}


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def sides(results: Results) -> list[Record]:
    return [results["before"], *variants(results)]


def labels(results: Results) -> list[str]:
    others = variants(results)
    if len(others) == 1 and others[0]["pattern"]:
        return ["Before", "After"]
    return ["Before" if others else "Model", *(side["name"] for side in others)]


def _windowed(results: Results) -> list[Record]:
    return [side for side in variants(results) if side["pattern"]]


def _figures(task: Record) -> list[Record]:
    return [task["before"], *task["variants"]]


def verdict(results: Results) -> list[str]:
    tasks, before, lines = results["summary"]["tasks"], results["before"], []
    able = {name: task for name, task in tasks.items() if task["able"]}
    if not results["after"] and able:
        reach = ", ".join(f"{_effective(task, task['before'])} for {name}" for name, task in able.items())
        lines.append(f"Effective context in tokens: {reach}. {_contexts(results)}".strip())
    for index, side in enumerate(variants(results)):
        parts = [_pattern(side), _retention(tasks, index), _shrinking(able, index), _price(results, side)]
        text = [part for part in parts if part]
        lines += text if len(variants(results)) == 1 else [f"{side['name']}: {' '.join(text)}"]
    if unable := [name for name, task in tasks.items() if not task["able"] and task["short_length"]]:
        lines.append(f"The unpatched model cannot do {', '.join(unable)} at all, so no loss can be measured there.")
    if unfit := [name for name, task in tasks.items() if not task["short_length"]]:
        lines.append(f"No length was long enough to hold {', '.join(unfit)}.")
    if over := [n for n in results["settings"]["lengths"] if before["limit"] and n > before["limit"]]:
        lines.append(f"The unpatched model cannot take {', '.join(f'{n:,}' for n in over)} tokens.")
    if results["after"] and results["settings"]["text"] == OWN_SAMPLES:
        lines.append("Real documents lean more on distant text, so expect more perplexity on them; --data measures it.")
    for task, values in before["tasks"].items():
        within = [side for side in _windowed(results) if not side["tasks"][task]["longer_than_window"]]
        if values["samples"] and within:
            which = "" if len(variants(results)) == 1 else f" of {', '.join(side['name'] for side in within)}"
            lines.append(f"Every sample of {task} fits in the window{which}, so it says nothing about the window.")
        if cut := values["longer_than_max_length"]:
            lines.append(f"{cut} samples of {task} were cut or split at {values['max_length']:,} tokens, in every run.")
    return lines


def _pattern(side: Record) -> str:
    if not (pattern := side["pattern"]):
        return "Full attention."
    full, heads = (
        sum(map(len, pattern["full_heads"].values())),
        side["shape"]["softmax_layers"] * side["shape"]["kv_heads"],
    )
    return f"Window {pattern['window']}, {pattern['sinks']} sinks; {full} of {heads} KV heads keep full attention."


def _retention(tasks: Record, index: int) -> str:
    figures = {name: task["variants"][index] for name, task in tasks.items()}
    if not any(each["questions_beyond_window"] for each in figures.values()):
        return "No needle lay beyond the window, so the grid says nothing about what is lost."
    kept = [f"{each['retained']:.0%} on {name}" for name, each in figures.items() if each["retained"] is not None]
    if not kept:
        return "The unpatched model does too badly beyond the window for the grid to show what the patch loses."
    return f"Beyond the window, its share of the unpatched model's accuracy is {', '.join(kept)}."


def _shrinking(able: Record, index: int) -> str:
    less = []
    for name, task in able.items():
        before, after = task["before"], task["variants"][index]
        was, now = before["effective_context"] or 0, after["effective_context"] or 0
        if now < was:
            changes = [cell["accuracy_change"] for cell in after["lengths"] if now < cell["length"] <= was]
            is_clear = any(each and each["margin"] is not None and each["mean"] < -each["margin"] for each in changes)
            doubt = "" if is_clear else ", within noise"
            less.append(f"{name} ({_effective(task, before)} to {_effective(task, after)}{doubt})")
    if less:
        return f"The effective context shrinks for {', '.join(less)}."
    measured = any(task["before"]["effective_context"] for task in able.values())
    return "The effective context does not shrink at these lengths." if measured else ""


def _price(results: Results, side: Record) -> str:
    before = results["before"]
    ratio = side["perplexity"]["value"] / before["perplexity"]["value"]
    text = f"Perplexity on {results['settings']['text']} changes by {ratio - 1:+.1%}."
    if not (side["kv_bytes"] and before["kv_bytes"]):
        return text
    share = side["kv_bytes"] / before["kv_bytes"]
    return f"At {longest(results):,} tokens the KV cache takes {share:.0%} of the memory. {text}"


def longest(results: Results) -> int:
    """The longest length that every side takes."""
    return max(n for n in results["settings"]["lengths"] if all(n <= (side["limit"] or n) for side in sides(results)))


def _effective(task: Record, figures: Record) -> str:
    if not task["able"]:
        return "cannot do the task" if task["short_length"] else "does not fit"
    lengths, found = [each["length"] for each in figures["lengths"]], figures["effective_context"]
    if found is None:
        return f"under {lengths[0]:,}" if lengths else "not measured"
    return f"{found:,}" + "+" * (found == lengths[-1])


def _contexts(results: Results) -> str:
    advertised, trained = (results["model"][f"{kind}_context"] for kind in ("advertised", "trained"))
    return (
        f"The config advertises {advertised:,} tokens; it was trained to {trained:,} before any RoPE scaling."
        if advertised
        else ""
    )


def _interval(value: Record | None, form: str, scale: float = 1) -> str:
    if value is None:
        return ""
    margin = "" if value["margin"] is None else f" ± {value['margin'] * scale:{form.lstrip('+')}}"
    return f"{value['mean'] * scale:{form}}{margin}"


def effective_table(results: Results) -> Table:
    threshold = results["settings"]["threshold"]
    bar = (
        f"RULER's {RULER:.1%}" if threshold == "ruler" else f"{threshold:.0%} of the unpatched model's in short context"
    )
    note = f"The longest length up to which accuracy stays at {bar}; + marks the longest tested. {_contexts(results)}"
    rows = [
        [name, *(_effective(task, figures) for figures in _figures(task))]
        for name, task in results["summary"]["tasks"].items()
    ]
    return Table("Effective context", note.strip(), ["Task", *labels(results)], rows)


def needle_table(results: Results) -> Table:
    """Each task at each length."""
    rows, names = [], labels(results)
    for name, task in results["summary"]["tasks"].items():
        for length in results["settings"]["lengths"]:
            row = [name, f"{length:,}"]
            for index, (side, figures) in enumerate(zip(sides(results), _figures(task), strict=True)):
                cell = next(iter(select(figures["lengths"], length=length)), None)
                if cell is None:
                    row += [missing(side, length), *[""] * bool(index)]
                    continue
                row.append(f"{cell['log_prob']['mean']:.2f} ({cell['accuracy']['mean']:.0%})")
                if index:
                    points = _interval(cell["accuracy_change"], "+.0f", 100)
                    row.append(points and f"{_interval(cell['log_prob_change'], '+.2f')} ({points})")
            rows.append(row)
    header = ["Task", "Tokens", names[0], *(text for name in names[1:] for text in (name, "Change"))]
    note = "The right answer's log-probability, then accuracy. Changes have 95% intervals from paired samples."
    return Table("Needle grid by length", note, header, rows)


def missing(side: Record, length: int) -> str:
    return "past context" if length > (side["limit"] or length) else "does not fit"


def measure_table(results: Results) -> Table:
    every, summary = sides(results), results["summary"]
    rows = []
    if len(every) == 2 and summary["before"]["needle_beyond_window"] is not None:
        label = f"Needle accuracy beyond the window ({next(iter(summary['tasks']))})"
        rows.append([label, *(f"{summary[side]['needle_beyond_window']:.1%}" for side in ("before", "after"))])
    for label, kind, key in (
        ("Accuracy with the needles removed", "control", "correct"),
        ("Invents a fact that was never stated", "refusal", "invented"),
    ):
        shared = [[r for r in side[kind] if r["length"] <= longest(results)] for side in every]
        if all(shared):
            rows.append([label, *(f"{average(records, key):.1%}" for records in shared)])
    label = "Perplexity" + " past the window" * bool(results["pattern"])
    rows.append([label, *(f"{side['perplexity']['value']:.2f}" for side in every)])
    if all(side["kv_bytes"] for side in every):
        rows.append([f"KV cache at {longest(results):,} tokens", *(size(side["kv_bytes"]) for side in every)])
    return Table("Controls, perplexity and memory", "", ["Measure", *labels(results)], rows)


def harness_table(results: Results) -> Table:
    def score(metric: Record) -> str:
        return f"{metric['value']:.4g}" + ("" if metric["stderr"] is None else f" ± {metric['stderr']:.2g}")

    rows = []
    for task, values in results["before"]["tasks"].items():
        counts = ", ".join(str(side["tasks"][task]["longer_than_window"]) for side in _windowed(results))
        past = f"{counts} of {values['samples']}" if values["samples"] and counts else ""
        for name in values["metrics"]:
            rows.append(
                [f"{task} {name}", *(score(side["tasks"][task]["metrics"][name]) for side in sides(results)), past]
            )
    return Table("lm-eval", "With standard errors.", ["Task", *labels(results), "Samples past the window"], rows)


def cost_table(results: Results) -> Table:
    rows = []
    for key, (label, form) in COSTS.items():
        for length in results["settings"]["lengths"]:
            cells = [next((cell[key] for cell in select(side["cost"], length=length)), None) for side in sides(results)]
            if any(cells):
                rows.append([label, f"{length:,}", *(form(cell) if cell else "-" for cell in cells)])
    note = f"One row through the real cache, on {results['environment']['hardware']}."
    return Table("Cost", note, ["Measure", "Tokens", *labels(results)], rows)


def tables(results: Results) -> dict[str, Table]:
    """Those that have rows."""
    made = {
        "effective": effective_table(results),
        "measures": measure_table(results),
        "needles": needle_table(results),
        "harness": harness_table(results),
        "cost": cost_table(results),
    }
    return {name: table for name, table in made.items() if table.rows}


def as_text(results: Results) -> str:
    parts = [
        f"{table.title}. {table.note}".strip() + f"\n{columns([table.header, *table.rows])}"
        for table in tables(results).values()
    ]
    return "\n\n".join([*parts, "\n".join(verdict(results))])


def shortfalls(results: Results, least: float) -> list[str]:
    """Why the results fail `--fail-under`. Having measured nothing is a failure too."""
    found = [] if results["after"] else ["there is no variant to compare"]
    for index, side in enumerate(variants(results)):
        shares = {name: task["variants"][index]["retained"] for name, task in results["summary"]["tasks"].items()}
        if all(share is None for share in shares.values()):
            found.append(f"no task could measure what {side['name']} loses")
        low = {name: share for name, share in shares.items() if share is not None and share < least}
        found += [f"{side['name']} keeps {share:.1%} on {name}, under {least:.1%}" for name, share in low.items()]
    return found
