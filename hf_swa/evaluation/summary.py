"""From the results to the tables that people read, in the terminal, the report and the card."""

from collections.abc import Callable
from typing import NamedTuple

from ..console import columns
from ..data.tasks import USER_TASKS
from ..spec.sizes import size
from .agreement import SHORTEST_BAND, figure, shortfall
from .intervals import Record, sign, with_margin
from .keeping import name_of, perplexity_kept
from .results import (
    RULER,
    Results,
    average,
    beyond_window,
    fits_window,
    interval,
    lengths_of,
    longest,
    metrics,
    own_tasks,
    paired,
    select,
    sides,
    variants,
)
from .rivals import standings
from .verdict import contexts, effective, effective_change, verdict, yardsticks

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


def labels(results: Results) -> list[str]:
    others = variants(results)
    if len(others) == 1 and others[0]["pattern"]:
        return ["Before", "After"]
    return ["Before" if others else "Model", *(side["name"] for side in others)]


def _windowed(results: Results) -> list[Record]:
    return [side for side in variants(results) if side["pattern"]]


def _figures(task: Record) -> list[Record]:
    return [task["before"], *task["variants"]]


def effective_table(results: Results) -> Table:
    threshold = results["settings"]["threshold"]
    bar = (
        f"RULER's {RULER:.1%}" if threshold == "ruler" else f"{threshold:.0%} of the unpatched model's in short context"
    )
    note = f"The longest length up to which accuracy stays at {bar}; + marks the longest tested. {contexts(results)}"
    rows = [
        [name, effective(task, task["before"]), *(_effective_after(task, figures) for figures in task["variants"])]
        for name, task in results["summary"]["tasks"].items()
    ]
    return Table("Effective context", note.strip(), ["Task", *labels(results)], rows)


def _effective_after(task: Record, figures: Record) -> str:
    direction, is_clear = effective_change(task, figures)
    if direction and not is_clear:
        return "no clear gain" if direction > 0 else f"{effective(task, figures)}, within noise"
    return effective(task, figures)


def needle_table(results: Results) -> Table:
    """Each task at each length."""
    rows, names = [], labels(results)
    for name, task in results["summary"]["tasks"].items():
        for length in lengths_of(results, name):
            row = [name, f"{length:,}"]
            for index, (side, figures) in enumerate(zip(sides(results), _figures(task), strict=True)):
                cell = next(iter(select(figures["lengths"], length=length)), None)
                if cell is None:
                    row += [missing(side, length), *[""] * bool(index)]
                    continue
                row.append(f"{cell['log_prob']['mean']:.2f} ({cell['accuracy']['mean']:.0%})")
                if index:
                    points = with_margin(cell["accuracy_change"], "+.0f", 100)
                    row.append(points and f"{with_margin(cell['log_prob_change'], '+.2f')} ({points})")
            rows.append(row)
    header = ["Task", "Tokens", names[0], *(text for name in names[1:] for text in (name, "Change"))]
    note = "The right answer's log-probability, then accuracy. Changes have 95% intervals from paired samples."
    return Table("Needle grid by length", note, header, rows)


def missing(side: Record, length: int) -> str:
    return "past context" if length > (side["limit"] or length) else "does not fit"


def measure_table(results: Results) -> Table:
    every, task, length = sides(results), results["settings"]["needle_tasks"][0], longest(results)
    rows = []
    pairs = select(paired(every[0], every[1], task), length=length) if len(every) == 2 else []
    if far := [pair for pair in pairs if beyond_window(every[1], pair)]:
        found = [interval(side, lambda r: r["correct"], True) for side in ([pair["before"] for pair in far], far)]
        label = f"Accuracy beyond the window at {length:,} tokens ({task}), %"
        rows.append([label, *(with_margin(each, ".0f", 100) for each in found)])
    for label, kind, key in (
        ("Accuracy with the needles removed", "control", "correct"),
        ("Invents a fact that was never stated", "refusal", "invented"),
    ):
        shared = [[r for r in side[kind] if r["length"] <= length] for side in every]
        if all(shared):
            rows.append([label, *(f"{average(records, key):.1%}" for records in shared)])
    label = "Perplexity" + " past the window" * bool(results["pattern"])
    rows.append([label, *(f"{side['perplexity']['value']:.2f}" for side in every)])
    if all(side["kv_bytes"] for side in every):
        rows.append([f"KV cache at {length:,} tokens", *(size(side["kv_bytes"]) for side in every)])
    return Table("Controls, perplexity and memory", "", ["Measure", *labels(results)], rows)


def rival_table(results: Results) -> Table:
    title, every = "Beside a plain rounded cache", standings(results)
    if not every:
        return Table(title, "", [], [])
    first = every[0]
    rows = [
        [f"KV cache at {n:,} tokens", *(f"{size(each.bytes[n])} ({each.share_at(n):.0%})" for each in every)]
        for n in first.bytes
    ]
    rows.append(["Change in perplexity, %", "", *(with_margin(x.perplexity_change, "+z.1f", 100) for x in every[1:])])
    for task, records in first.answers.items():
        label = f"{task}, % of {len(records)} questions"
        rows.append([label, *(with_margin(each.accuracy(task), ".0f", 100) for each in every)])
    note = (
        "The rounded caches are on the original weights, with every head full. Bytes are in the checkpoint's dtype. "
        f"All get the same questions, beyond the window at {longest(results):,} tokens."
    )
    return Table(title, note, ["Measure", *(each.name for each in every)], rows)


def prompt_table(results: Results) -> Table:
    if not (every := results["summary"].get("prompts")):
        return Table("", "", [], [])
    beside = yardsticks(results)
    models, rows = [*every["variants"], *beside.values()], []
    parts = [("all", models)] + [
        (_band(cells[0]["up_to"]), list(cells)) for cells in zip(*(each["lengths"] for each in models), strict=True)
    ]
    forms: dict[str, Callable[[Record], str]] = {
        "Same top token, %": lambda cell: with_margin(figure(cell, "top1"), ".1f", 100),
        "KL, nats": lambda cell: with_margin(figure(cell, "kl"), ".4f"),
        "Replies unchanged": lambda cell: f"{cell['unchanged']:,}",
    }
    for label, form in forms.items():
        shown = parts[: 1 if len(parts) == 2 or label.startswith("Replies") else None]
        rows += [[label, name, f"{cells[0]['count']:,}", *map(form, cells)] for name, cells in shown]
    note = (
        "Each model reads the same reply, and is compared with the original at every token, with 95% intervals over "
        f"the prompts. {every['within_window']:,} of {every['count']:,} prompts never left the window."
    )
    note += " The column bfloat16 compares the original in bfloat16 and in float32." * ("bfloat16" in beside)
    return Table("Your prompts", note, ["Measure", "Length", "Prompts", *labels(results)[1:], *beside], rows)


def _band(most: int) -> str:
    return f"up to {most}" if most == SHORTEST_BAND else f"{most // 2 + 1:,} to {most:,}"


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


def _share_table(results: Results, title: str, note: str, candidates: list[Record]) -> Table:
    measures = list(dict.fromkeys(name for each in candidates for name in each["kept"]))
    rows = [
        [
            name_of(each),
            f"{each['bytes'] / results['search']['whole_bytes']:.1%}",
            *(f"{each['kept'][name]:.1%}" if name in each["kept"] else "" for name in measures),
        ]
        for each in candidates
    ]
    return Table(title, note, ["Candidate", "Cache", *measures], rows)


def confirmation_table(results: Results) -> Table:
    note = "The share kept on data that the search did not see, in the order tried. The last is the checkpoint."
    return _share_table(results, "Confirmation", note, results.get("search", {}).get("confirmations", []))


def candidate_table(results: Results) -> Table:
    """Too long for a terminal."""
    note = (
        "The share kept on the search's own data. A task counts by the probability of its answers here, and your "
        "prompts count less their expected margin. A blank was not needed to decide."
    )
    every = sorted(results.get("search", {}).get("candidates", []), key=lambda each: each["bytes"])
    return _share_table(results, "Candidates", note, every)


def tables(results: Results) -> dict[str, Table]:
    """Those that have rows."""
    made = {
        "effective": effective_table(results),
        "measures": measure_table(results),
        "needles": needle_table(results),
        "harness": harness_table(results),
        "cost": cost_table(results),
        "rivals": rival_table(results),
        "prompts": prompt_table(results),
        "confirmation": confirmation_table(results),
    }
    return {name: table for name, table in made.items() if table.rows}


def as_text(results: Results) -> str:
    parts = [
        f"{table.title}. {table.note}".strip() + f"\n{columns([table.header, *table.rows])}"
        for table in tables(results).values()
    ]
    return "\n\n".join([*parts, "\n".join(verdict(results))])


def shortfalls(results: Results, least: float, with_perplexity: bool = False) -> list[str]:
    """Why the results fail `--fail-under`, or with the perplexity `--keep`. Having measured nothing is a failure."""
    found = [] if results["after"] else ["there is no variant to compare"]
    for index, side in enumerate(variants(results)):
        tasks = {name: task["variants"][index] for name, task in results["summary"]["tasks"].items()}
        if with_perplexity and (kept := perplexity_kept(results["before"], side)) < least:
            found.append(f"{side['name']} keeps {kept:.1%} on perplexity, under {least:.1%}")
        if prompts := results["summary"].get("prompts"):
            found += filter(None, [shortfall(side["name"], prompts["variants"][index], least)])
        elif not with_perplexity and all(figures["retained"] is None for figures in tasks.values()):
            found.append(f"no task could measure what {side['name']} loses")
        found += [text for name in tasks if (text := _shortfall(results, side, name, tasks[name], least))]
        for task in results["before"]["tasks"]:
            found += _harness_shortfalls(results["before"], side, task, least)
    return found


def _harness_shortfalls(before: Record, side: Record, task: str, least: float) -> list[str]:
    is_own, found, name = task in own_tasks(before), metrics(before, side, task), side["name"]
    if low := [metric for metric in found if metric.kept < least - 1e-9 and metric.is_loss]:
        return [f"{name} keeps {metric.kept:.1%} on {metric.name}, under {least:.1%}" for metric in low]
    if is_own and fits_window(side, task):
        return [f"your {task} could not measure what {name} loses: every sample fits in the window"]
    if is_own and not found and before["tasks"][task]["samples"]:
        return [f"your {task} could not measure what {name} loses: the unpatched model has no score to lose"]
    return [
        f"your {metric.name} is inconclusive: {name} keeps {metric.kept:.1%}, but the 95% interval does not rule out "
        f"under {least:.1%}; give it more samples"
        for metric in found
        if is_own and not metric.clearly_keeps(least)
    ]


def _shortfall(results: Results, side: Record, task: str, figures: Record, least: float) -> str | None:
    """Judged at the longest length that can be measured, over all lengths, and wherever it is clearly too low."""
    cells, is_own = [cell for cell in figures["lengths"] if cell["retained"] is not None], task in USER_TASKS
    far = [pair for pair in paired(results["before"], side, task) if beyond_window(side, pair)]

    def surplus(cell: Record) -> Record | None:
        pairs = select(far, length=cell["length"])
        return interval(pairs, lambda pair: pair["correct"] - least * pair["before"]["correct"], is_share=True)

    judged = [cell for cell in cells if cell is cells[-1] or sign(surplus(cell)) < 0]
    shares = {f"at {cell['length']:,} tokens": cell["retained"] for cell in judged}
    shares |= {} if figures["retained"] is None else {"over all lengths": figures["retained"]}
    where = min(shares, key=shares.__getitem__, default="")
    if where and shares[where] < least - 1e-9:
        return f"{side['name']} keeps {shares[where]:.1%} on {task} {where}, under {least:.1%}"
    if not is_own:
        return None
    stated = longest(results)
    if not (there := select(cells, length=stated)):
        cause = (
            "the unpatched model does too badly" if select(far, length=stated) else "no answer lay beyond the window"
        )
        return f"your {task} could not measure what {side['name']} loses: {cause} at {stated:,} tokens"
    for cell in (there[0], cells[-1]):
        if sign(surplus(cell)) <= 0:
            return (
                f"your {task} is inconclusive: {side['name']} keeps {cell['retained']:.1%} at {cell['length']:,} "
                f"tokens, but the 95% interval does not rule out under {least:.1%}; give more --samples"
            )
    return None
