"""One self-contained HTML page, drawn from the results alone."""

import base64
import os
import re
from importlib.resources import files

import jinja2

from . import figures, summary
from .intervals import Record
from .results import Results, select, sides
from .rivals import standings

PICTURES = ("needles.png", "heads.png", "perplexity.png", "bytes.png")
ABOUT = {
    "single": "One number is hidden among near-duplicates about other things.",
    "multikey": "A number is hidden at every depth, among more of the same wording; one is asked for.",
    "multivalue": "One key has a number at every depth; all are asked for, in any order.",
    "multiquery": "A number is hidden at every depth; all are asked for at once, in a given order.",
    "multihop": "A value passes along a chain of variables that lie apart; all the variables are asked for.",
    "common-words": "The ten most common words of a long list.",
    "frequent-words": "The three most frequent of many invented words.",
    "key-value": "The value of one key in a JSON object of random UUIDs.",
    "reasoning": "Where a thing is, given who took it and where they walked.",
    "copy": "The reply is given the start of a passage of the text, and goes on with it word for word.",
    "many-shot": "Many examples give each class of words an arbitrary label; a word has to be given its label.",
    "needle": "Your needle, question and answer.",
    "documents": "Your questions, each with its document hidden among the others.",
}


def _examples(results: Results) -> list[Record]:
    """Each reply in three parts: what both say, the word where they first differ, and the rest."""
    prompts, found = results["prompts"], []
    for example in prompts["examples"] if prompts else []:
        (one, other), record = example["replies"], prompts["variants"][0][example["index"]]
        shared = os.path.commonprefix([one, other])
        shared = shared if one == other else re.sub(r"\w{1,20}\Z", "", shared)
        parts = [(shared, *re.split(r"(\s*\S{0,30})", text[len(shared) :], maxsplit=1)[1:]) for text in (one, other)]
        found.append(example | record | {"parts": parts, "is_same": one == other})
    return found


def report_files(results: Results) -> dict[str, bytes]:
    """`report.html`, and as files for the model card the pictures of the first task and variant."""
    every, names = sides(results), summary.labels(results)
    tasks = [task for task in results["settings"]["needle_tasks"] if any(select(s["needle"], task=task) for s in every)]
    shown = range(1, len(every)) or [0]
    maps = {task: [figures.needle_maps(results, task, index) for index in shown] for task in tasks}
    heads = [(name, figures.head_map(side)) for name, side in zip(names, every, strict=True) if side["pattern"]]
    curves = figures.perplexity_curves(results["by_position"]) if results["by_position"] else None
    rivals = figures.rival_picture(found) if (found := standings(results)) else None
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        results=results,
        verdict=summary.verdict(results),
        tables=summary.tables(results) | {"candidates": summary.candidate_table(results)},
        settings=results["settings"] | results["environment"],
        about=ABOUT,
        maps=maps,
        heads=heads,
        curves=curves,
        rivals=rivals,
        search=figures.search_picture(results["search"]) if "search" in results else None,
        names=names,
        examples=_examples(results),
    )
    first = (maps[tasks[0]][0] if tasks else None, heads[0][1] if heads else None, curves, rivals)
    return {name: data for name, data in zip(PICTURES, first, strict=True) if data} | {"report.html": page.encode()}
