"""Run `hf-swa eval` on some variants of a model and on its rivals, and write one table of docs/quality.md."""

import argparse
import json
from pathlib import Path
from typing import Any

import hf_swa
from hf_swa.evaluation.figures import Point, quality_against_bytes
from hf_swa.evaluation.intervals import Record, with_margin
from hf_swa.evaluation.results import Results, change, longest
from hf_swa.evaluation.rivals import Standing, standings
from hf_swa.hub.safe_results import safe_results
from hf_swa.hub.source import ModelSource
from hf_swa.planning.footprint import kv_shape

from . import pages

STATED = 8192  # the length at which bytes are compared, if the model takes it
PICTURED = "main"


def measure(given: argparse.Namespace, text: str) -> Results:
    """The tasks are hidden in the prose. Of the code only the perplexity is used, so its grid is the least possible."""
    grid = {"needle_tasks": given.needle_tasks, "samples": given.samples, "tasks": given.tasks, "limit": given.limit}
    options = grid | {"include_path": Path(__file__).parent / "tasks" if given.tasks else None}
    options = options if text == "prose" else {"needle_tasks": "copy", "samples": 1}
    sizes = {"lengths": [given.length], "stream_length": min(given.length, 256)}
    data, out = getattr(given, text), given.out / text
    return safe_results(hf_swa.evaluate(given.model, out=out, variants=given.variants, data=data, **sizes, **options))


def pattern_of(standing: Standing) -> hf_swa.Pattern | None:
    return standing.side["pattern"] and hf_swa.Pattern.from_dict(standing.side["pattern"])


def label(standing: Standing, original: Standing) -> str:
    if standing.kind != "variant" or not (pattern := pattern_of(standing)):
        return standing.name.capitalize()
    rounding = f" in {pattern.kv_dtype}" * bool(pattern.kv_dtype)
    untrained = ", untrained" * (standing.side["weights"] == original.side["weights"])
    return f"W={pattern.window}, {pattern.num_full_heads} full heads{rounding}{untrained}"


def kept(standing: Standing, original: Standing, *tasks: str) -> Record | None:
    """The share of the original's right answers, with the interval of the paired change."""
    pairs = [
        mine | {"before": theirs, "sample": (task, mine["sample"])}
        for task in tasks
        for mine, theirs in zip(standing.answers[task], original.answers[task], strict=True)
    ]
    found, whole = change(pairs, "correct"), original.accuracy(*tasks)
    if not (found and whole and whole["mean"]):
        return None
    return {"mean": 1 + found["mean"] / whole["mean"], "margin": found["margin"] and found["margin"] / whole["mean"]}


def table(measured: dict[str, Results], shares: list[float], stated: int) -> str:
    results, by_text = measured["prose"], {text: standings(each) for text, each in measured.items()}
    original, settings = by_text["prose"][0], results["settings"]
    tasks, harness = list(original.answers), list(original.side["tasks"])
    rows = []
    for index, standing in enumerate(by_text["prose"]):
        if index:
            cells = [with_margin(each[index].perplexity_change, "+.1f", 100) for each in by_text.values()]
            cells += [with_margin(kept(standing, original, task), ".0f", 100) for task in tasks]
        else:
            cells = [f"({each[0].side['perplexity']['value']:.2f})" for each in by_text.values()]
            cells += [
                f"({(original.accuracy(task) or {})['mean']:.0%} of {len(original.answers[task])})" for task in tasks
            ]
        scores = standing.side.get("tasks")
        cells += [f"{scores[task]['metrics']['acc']['value']:.1%}" if scores else "" for task in harness]
        rows.append([label(standing, original), f"{shares[index]:.1%}", *cells])
    header = [f"Bytes at {stated:,}", *(f"Perplexity on {text}, %" for text in measured)]
    header += [f"`{task}` kept, %" for task in tasks] + [f"`{task}`" for task in harness]
    heading = f"{results['model']['name']} in {settings['dtype']} at {longest(results):,} tokens"
    heading += f", with {settings['samples']} texts for each task."
    if unable := [f"`{task}`" for task in settings["needle_tasks"] if task not in tasks]:
        heading += f" The original cannot do {', '.join(unable)}."
    return f"{heading}\n\n{pages.markdown(['Cache', *header], rows)}"


def picture(measured: dict[str, Results], shares: list[float], stated: int) -> bytes:
    every = standings(measured["prose"])
    values: dict[str, list[Any]] = {
        f"Change in perplexity on {text}": [each.perplexity_change for each in standings(results)]
        for text, results in measured.items()
    }
    values["Accuracy beyond the window"] = [each.accuracy() for each in every]
    panels = {
        title: [
            Point(label(each, every[0]), each.kind, share, value["mean"], value["margin"])
            for each, share, value in zip(every, shares, found, strict=True)
        ]
        for title, found in values.items()
        if all(found)
    }
    return quality_against_bytes(panels, stated)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help=f"its marker in the page; {PICTURED!r} also draws the picture")
    parser.add_argument("model", help="the original")
    parser.add_argument("variants", nargs="+", help="checkpoints or pattern files made from it")
    parser.add_argument("--prose", type=Path, required=True, help="text that no variant has seen")
    parser.add_argument("--code", type=Path, help="the same, for a second perplexity")
    parser.add_argument("--out", type=Path, required=True, help="for `hf-swa eval`; the same folder resumes")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--needle-tasks", default="multikey,copy,key-value,many-shot")
    parser.add_argument("--tasks", help="from eval/tasks")
    parser.add_argument("--limit", type=int)
    given = parser.parse_args(argv)
    measured = {text: measure(given, text) for text in ("prose", "code") if getattr(given, text)}
    (pages.RESULTS / f"quality-{given.table}.json").write_text(json.dumps(measured) + "\n")
    source = ModelSource(given.model)
    kv, stated = kv_shape(source.spec, source.config), min(STATED, source.context)
    shares = [kv.allocated(pattern_of(x), stated) / kv.allocated(None, stated) for x in standings(measured["prose"])]
    pages.fill("quality.md", given.table, text := table(measured, shares, stated))
    if given.table == PICTURED:
        (pages.DOCS / "quality.png").write_bytes(picture(measured, shares, stated))
    print(text)


if __name__ == "__main__":
    main()
