"""`results.json`: reading it in any version, and the statistics that follow from its records."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from ..errors import InputError
from ..spec import formats
from .agreement import agreement
from .intervals import Record, least_margin, mean_interval

OWN_SAMPLES = "the unpatched model's own samples"
RULER = 0.856
USABLE = 0.2  # if the unpatched model beats its control by less, it cannot do the task, and no loss can be measured
Results = dict[str, Any]
_KEYS = {  # with the version that each came in
    **dict.fromkeys(("model", "pattern", "settings", "environment", "before", "after", "summary"), 1),
    **{"variants": 2, "by_position": 2, "rivals": 3, "prompts": 3},
}
_OPTIONAL = ("serving", "search")  # which only `convert` writes


def read_results(path: str | os.PathLike[str]) -> Results:
    """From a `results.json`, or a folder that holds one."""
    path = Path(path, "results.json") if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the results in {path}: {error}") from error
    version = data.get("format_version") if isinstance(data, dict) else None
    keys = {key for key, since in _KEYS.items() if isinstance(version, int) and since <= version}
    formats.RESULTS.check(data, keys | {key for key in _OPTIONAL if version and key in data})
    try:
        data = _from_version_1(data) if version == 1 else data
        data = _from_version_2(data) if version in (1, 2) else data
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
    return data | {"variants": [], "by_position": {}}


def _from_version_2(data: Results) -> Results:
    """It had no rivals and no prompts, and asked every task at every length."""
    for side in sides(data):
        side["cache_bytes"] = []
    data["settings"]["spot_checks"] = []
    return data | {"format_version": formats.RESULTS.version, "rivals": [], "prompts": None}


def variants(results: Results) -> list[Record]:
    return [results["after"], *results["variants"]] if results["after"] else []


def sides(results: Results) -> list[Record]:
    return [results["before"], *variants(results)]


def longest(results: Results) -> int:
    """The longest length that every side takes. The saving in memory is stated for it."""
    return max(n for n in results["settings"]["lengths"] if all(n <= (side["limit"] or n) for side in sides(results)))


def lengths_of(results: Results, task: str) -> list[int]:
    """Those that it was asked at."""
    return [longest(results)] if task in results["settings"]["spot_checks"] else results["settings"]["lengths"]


def beyond_window(side: Record, record: Record) -> bool:
    return not side["pattern"] or bool(record["distance"] >= side["pattern"]["window"])


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    return [record for record in records if wanted.items() <= record.items()]


def average(records: list[Record], key: str) -> float | None:
    return float(mean(record[key] for record in records)) if records else None


def interval(records: list[Record], value: Callable[[Record], float], is_share: bool = False) -> Record | None:
    """Over the texts that the questions were about."""
    texts = defaultdict(list)
    for record in records:
        texts[record["length"], record["sample"]].append(value(record))
    return mean_interval(list(texts.values()), is_share)


def perplexity_change(before: Record, side: Record) -> Record:
    """Of its logarithm, over paired stretches of the text if the results have them."""
    a, b = before["perplexity"], side["perplexity"]
    found = mean_interval([[y - x] for x, y in zip(a.get("stretches", []), b.get("stretches", []), strict=False)])
    return {"mean": math.log(b["value"] / a["value"]), "margin": found and found["margin"]}


class Metric(NamedTuple):
    """An lm-eval metric, before and after. `far` samples reach past the window; a group of tasks has none."""

    name: str
    was: Record
    now: Record
    far: int

    @property
    def _ordered(self) -> tuple[Record, Record]:
        return (self.now, self.was) if self.was["higher_is_better"] else (self.was, self.now)

    @property
    def kept(self) -> float:
        part, whole = self._ordered
        return part["value"] / whole["value"] if whole["value"] > 0 else 1.0

    @property
    def is_loss(self) -> bool:
        return self.kept < 1 and self._surplus(1) < -self._margin(1)

    def clearly_keeps(self, least: float) -> bool:
        is_share = self.was["higher_is_better"] and self.far and max(self.was["value"], self.now["value"]) <= 1
        return self._surplus(least) >= max(self._margin(least), least_margin(self.far) if is_share else 0)

    def _surplus(self, least: float) -> float:
        part, whole = self._ordered
        return part["value"] - least * whole["value"]

    def _margin(self, least: float) -> float:
        part, whole = self._ordered
        return 1.96 * math.hypot(part["stderr"] or 0, least * (whole["stderr"] or 0))


def metrics(before: Record, side: Record, task: str) -> list[Metric]:
    """Those that can show a loss: it is known which way is better, and there is a score to lose."""
    after = side["tasks"][task]
    far = after["longer_than_window" if side["pattern"] else "samples"]
    return [
        Metric(f"{task} {name}", was, after["metrics"][name], far)
        for name, was in before["tasks"][task]["metrics"].items()
        if (is_good := was.get("higher_is_better")) is not None and (was["value"] > 0 or not is_good)
    ]


def harness_losses(before: Record, side: Record) -> Iterator[Metric]:
    return (metric for task in before["tasks"] for metric in metrics(before, side, task) if metric.is_loss)


def own_tasks(before: Record) -> list[str]:
    """The lm-eval tasks from `--include-path`, and any whose source is not recorded."""
    return [task for task, values in before["tasks"].items() if values.get("own", True)]


def fits_window(side: Record, task: str) -> bool:
    """Whether every sample of an lm-eval task does."""
    return bool(side["pattern"] and side["tasks"][task]["samples"] and not side["tasks"][task]["longer_than_window"])


def paired(before: Record, side: Record, task: str) -> list[Record]:
    """The side's records that the unpatched model has too, each with that one as "before"."""
    key = lambda record: (record["length"], record["sample"], record["depth"])  # noqa: E731
    partners = {key(record): record for record in select(before["needle"], task=task)}
    return [r | {"before": partners[key(r)]} for r in select(side["needle"], task=task) if key(r) in partners]


def change(pairs: list[Record], key: str) -> Record | None:
    return interval(pairs, lambda record: record[key] - record["before"][key], is_share=key == "correct")


def _task(results: Results, task: str) -> Record:
    before, threshold = results["before"], results["settings"]["threshold"]
    records = select(before["needle"], task=task)
    shortest = min((record["length"] for record in records), default=None)
    short = average(select(records, length=shortest), "correct")
    control = average(select(before["control"], task=task), "correct")
    able = short is not None and short - (control or 0) >= USABLE
    bar = RULER if threshold == "ruler" else threshold * (short or 0)

    def beyond(side: Record, pairs: list[Record]) -> Record:
        far = [pair for pair in pairs if beyond_window(side, pair)]
        was = average([pair["before"] for pair in far], "correct")
        measurable = able and was is not None and was - (control or 0) >= USABLE
        return {
            "retained": mean(pair["correct"] for pair in far) / was if measurable and was else None,
            "questions_beyond_window": len(far),
            "beyond_window": _scores(far, far),
        }

    def figures(side: Record) -> Record:
        own, effective, holds, lengths = select(side["needle"], task=task), None, able, []
        pairs = [] if side is before else paired(before, side, task)
        for length in sorted({record["length"] for record in own}):
            cell, partners = select(own, length=length), select(pairs, length=length)
            holds = holds and mean(record["correct"] for record in cell) >= bar - 1e-9
            effective = length if holds else effective
            lengths.append({"length": length, **_scores(cell, partners), **beyond(side, partners)})
        return {
            "effective_context": effective,
            **beyond(side, pairs),
            "control": average(select(side["control"], task=task), "correct"),
            "lengths": lengths,
        }

    first, *others = map(figures, sides(results))
    about = {"able": able, "short_length": shortest, "short_accuracy": short, "threshold": bar}
    return about | {"before": first, "variants": others}


def _scores(records: list[Record], pairs: list[Record]) -> Record:
    return {
        "log_prob": interval(records, lambda record: record["log_prob"]),
        "accuracy": interval(records, lambda record: record["correct"], is_share=True),
        "log_prob_change": change(pairs, "log_prob"),
        "accuracy_change": change(pairs, "correct"),
    }


def _prompts(results: Results) -> Record:
    """The first variant's agreement, and under further keys that of every model."""
    prompts, pattern = results["prompts"], results["pattern"]
    each = [agreement(own, side["pattern"]) for own, side in zip(prompts["variants"], variants(results), strict=True)]
    return each[0] | {
        "variants": each,
        "rivals": [agreement(records, pattern) for records in prompts["rivals"]],
        "precision": prompts["precision"] and agreement(prompts["precision"], pattern),
    }


def summarize(results: Results) -> Record:
    """Each task under "tasks". The other keys repeat the first task's headline for the first variant."""
    names, after = results["settings"]["needle_tasks"], results["after"]
    summary: Record = {"tasks": {task: _task(results, task) for task in names}}
    if not after:
        return summary
    if results["prompts"]:
        summary["prompts"] = _prompts(results)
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
