"""`results.json`: reading it in any version, and the statistics that follow from its records."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from scipy.special import stdtrit

from ..errors import InputError
from ..pattern import check_format

FORMAT_VERSION = 2
OWN_SAMPLES = "the unpatched model's own samples"
RULER = 0.856
USABLE = 0.2  # if the unpatched model beats its control by less, it cannot do the task, and no loss can be measured
Results = dict[str, Any]
Record = dict[str, Any]
_KEYS_1 = {"model", "pattern", "settings", "environment", "before", "after", "summary"}


def read_results(path: str | os.PathLike[str]) -> Results:
    """From a `results.json`, or a folder that holds one."""
    path = Path(path, "results.json") if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the results in {path}: {error}") from error
    is_first = isinstance(data, dict) and data.get("format_version") == 1
    check_format("results file", data, FORMAT_VERSION, _KEYS_1 | (set() if is_first else {"variants", "by_position"}))
    try:
        data = _from_version_1(data) if is_first else data
        return data | {"summary": summarize(data)}
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"the results in {path} are damaged: {error!r}") from error


def _from_version_1(data: Results) -> Results:
    """It had one task and one variant, its records in the order of their samples, and no timings."""
    settings = data["settings"]

    def numbered(records: list[Record], every: int) -> list[Record]:
        seen: dict[Any, int] = defaultdict(lambda: -every)
        for record in records:
            seen[cell := (record["length"], record["depth"])] += every
            record |= {"task": "multikey", "sample": seen[cell]}
        return records

    for name, pattern in (("before", None), ("after", data["pattern"])):
        side = data[name]
        side |= {"name": name, "pattern": pattern, "limit": None, "weights": None, "refusal": [], "cost": []}
        side |= {"needle": numbered(side["needle"], 1), "control": numbered(side["control"], 4)}
    settings |= {"needle_tasks": ["multikey"], "threshold": 0.9}
    data["model"] |= {"advertised_context": None, "trained_context": None, "license": None, "revision": None}
    layers, heads = data["model"]["layers"], data["model"]["kv_heads"]
    data["after"]["shape"] = {"layers": layers, "softmax_layers": layers, "kv_heads": heads}
    return data | {"format_version": FORMAT_VERSION, "variants": [], "by_position": {}}


def variants(results: Results) -> list[Record]:
    return [results["after"], *results["variants"]] if results["after"] else []


def beyond_window(side: Record, record: Record) -> bool:
    return not side["pattern"] or bool(record["distance"] >= side["pattern"]["window"])


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    return [record for record in records if wanted.items() <= record.items()]


def average(records: list[Record], key: str) -> float | None:
    return float(mean(record[key] for record in records)) if records else None


def interval(records: list[Record], value: Callable[[Record], float]) -> Record | None:
    """The mean with its 95% t interval. Questions on one text are not independent, so each text counts once."""
    texts = defaultdict(list)
    for record in records:
        texts[record["length"], record["sample"]].append(value(record))
    if not texts:
        return None
    count, centre = len(texts), sum(map(sum, texts.values())) / len(records)
    if count < 2:
        return {"mean": round(centre, 4), "margin": None}
    spread = stdev((sum(values) - centre * len(values)) * count / len(records) for values in texts.values())
    return {"mean": round(centre, 4), "margin": round(float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count), 4)}


def paired(before: Record, side: Record, task: str) -> list[Record]:
    """The side's records that the unpatched model has too, each with that one as "before"."""
    key = lambda record: (record["length"], record["sample"], record["depth"])  # noqa: E731
    partners = {key(record): record for record in select(before["needle"], task=task)}
    return [r | {"before": partners[key(r)]} for r in select(side["needle"], task=task) if key(r) in partners]


def change(pairs: list[Record], key: str) -> Record | None:
    return interval(pairs, lambda record: record[key] - record["before"][key])


def _task(results: Results, task: str) -> Record:
    before, threshold = results["before"], results["settings"]["threshold"]
    records = select(before["needle"], task=task)
    shortest = min((record["length"] for record in records), default=None)
    short = average(select(records, length=shortest), "correct")
    control = average(select(before["control"], task=task), "correct")
    able = short is not None and short - (control or 0) >= USABLE
    bar = RULER if threshold == "ruler" else threshold * (short or 0)

    def figures(side: Record) -> Record:
        own, effective, holds, lengths = select(side["needle"], task=task), None, able, []
        pairs = [] if side is before else paired(before, side, task)
        for length in sorted({record["length"] for record in own}):
            cell = select(own, length=length)
            holds = holds and mean(record["correct"] for record in cell) >= bar - 1e-9
            effective = length if holds else effective
            lengths.append({"length": length, **_scores(cell, select(pairs, length=length))})
        far = [pair for pair in pairs if beyond_window(side, pair)]
        was = average([pair["before"] for pair in far], "correct")
        measurable = able and was is not None and was - (control or 0) >= USABLE
        return {
            "effective_context": effective,
            "retained": mean(pair["correct"] for pair in far) / was if measurable and was else None,
            "questions_beyond_window": len(far),
            "beyond_window": _scores(far, far),
            "control": average(select(side["control"], task=task), "correct"),
            "lengths": lengths,
        }

    sides = [figures(side) for side in (before, *variants(results))]
    about = {"able": able, "short_length": shortest, "short_accuracy": short, "threshold": bar}
    return about | {"before": sides[0], "variants": sides[1:]}


def _scores(records: list[Record], pairs: list[Record]) -> Record:
    return {
        "log_prob": interval(records, lambda record: record["log_prob"]),
        "accuracy": interval(records, lambda record: record["correct"]),
        "log_prob_change": change(pairs, "log_prob"),
        "accuracy_change": change(pairs, "correct"),
    }


def summarize(results: Results) -> Record:
    """Each task under "tasks". The other keys repeat the first task's headline for the first variant."""
    names, after = results["settings"]["needle_tasks"], results["after"]
    summary: Record = {"tasks": {task: _task(results, task) for task in names}}
    if not after:
        return summary
    pairs = paired(results["before"], after, names[0])
    for name in ("before", "after"):
        far, near = (
            [pair.get(name, pair) for pair in pairs if beyond_window(after, pair) is wanted] for wanted in (True, False)
        )
        summary[name] = {
            "needle_beyond_window": average(far, "correct"),
            "needle_log_prob_beyond_window": average(far, "log_prob"),
            "needle_within_window": average(near, "correct"),
            "no_needle_control": average(select(results[name]["control"], task=names[0]), "correct"),
            "perplexity": results[name]["perplexity"]["value"],
            "kv_bytes": results[name]["kv_bytes"],
        }
    first = summary["tasks"][names[0]]["variants"][0]
    return summary | {key: first[key] for key in ("questions_beyond_window", "retained")}
