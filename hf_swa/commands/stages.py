"""The commands, as Python functions. `model` is a Hub id or a folder; `options` are the flags, with underscores."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError, QualityError
from ..evaluation.report import report_files
from ..evaluation.results import Results, read_results, summarize
from ..evaluation.summary import shortfalls
from ..hf.config import BASE_KEY
from ..hub.card import model_card
from ..spec.pattern import Pattern
from .adaptation import Adaptation
from .comparison import Comparison
from .job import Job
from .options import Options
from .recipes import with_recipe
from .request import Variant
from .source import Source
from .workspace import Record, Workspace, as_json, read_record

Location = str | os.PathLike[str]


def convert(
    model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any
) -> Results | None:
    """Calibrate, patch, adapt with LoRA, save to `out`, and evaluate the saved files.

    Returns the content of `results.json`; under `accelerate launch`, on the main process only.
    """
    job = Job("convert", out, *with_recipe("convert", model, recipe, options))
    adaptation, comparison = Adaptation(job), Comparison(job, job.source)
    with job.running(adaptation, comparison):
        comparison.forget_what_changed()
        adaptation.run()
        if not job.processes.is_main:
            return None
        saved = Source(job.workspace.out)
        settings = {"calibration_steps": job.calibration_steps, **adaptation.settings}
        results = comparison.run([Variant("converted", saved, saved.pattern)], settings)
        card = model_card(job.pattern, results["model"], results, left_out=saved.left_out)
        job.workspace.write_once("README.md", card.encode())
    return _judged(results, job.options)


def calibrate_to_folder(model: Location, *, out: Location, **options: Any) -> Pattern:
    """Choose the full heads, and write `pattern.json` and `scores.json` to `out`."""
    job = Job("calibrate", out, model, options)
    with job.running():
        job.write_pattern()
    return job.pattern


def patch_to_folder(model: Location, *, out: Location, **options: Any) -> Pattern:
    """Save the model with a pattern and unchanged weights."""
    job = Job("patch", out, model, options)
    with job.running():
        job.save()
    return job.pattern


def train(model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any) -> Pattern:
    """Adapt the model to a pattern with LoRA, and save it merged. `model` may be a recipe. Returns the pattern."""
    job = Job("train", out, *with_recipe("train", model, recipe, options))
    with job.running(adaptation := Adaptation(job)):
        adaptation.run()
    return job.pattern


def evaluate(model: Location, *, out: Location, **options: Any) -> Results:
    """Measure a model, with and without its patterns, and write the report to `out`. Returns `results.json`."""
    job = Job("eval", out, model, options)
    base = Source(job.options.base) if job.options.base else _recorded_base(job.source)
    comparison, variants = Comparison(job, base), job.variants
    if job.options.fail_under is not None and not (job.patches or variants or base is not job.source):
        raise InputError("fail_under compares with the unpatched model; give a --window, a pattern or a checkpoint")
    with job.running(comparison):
        comparison.forget_what_changed()
        if job.patches or base is not job.source:
            pattern = job.pattern if job.patches else None
            name = job.source.name if pattern == job.source.pattern else f"window {job.start.window}"
            variants = [Variant(name, job.source, pattern), *variants]
        before = "the same weights, unpatched" if base is job.source else base.name
        settings = {"before": before, "after": variants[0].name} if variants else {}
        return _judged(comparison.run(variants, settings), job.options)


def _recorded_base(source: Source) -> Source:
    """What a patched checkpoint was made from: as its folder records it, or else as its config does."""
    if source.pattern and (record := read_record(Path(source.path))):
        made_by = record.job
        if Path(made_by["model"]).is_absolute() and not Path(made_by["model"]).exists():
            raise InputError(f"the model to compare with is not at {made_by['model']}; say where it is with --base")
        return Source(made_by["model"], made_by["model_version"])
    origin = getattr(source.config, BASE_KEY, None)
    return Source(origin["name"], origin["revision"]) if origin else source


def report(results: Location, *, out: Location, **options: Any) -> Results:
    """Draw the report of a `results.json` again, in the new folder `out`."""
    given, data, workspace = Options.of("report", options), read_results(results), Workspace(out)
    data["settings"]["threshold"] = given.threshold or data["settings"]["threshold"]
    data["summary"] = summarize(data)
    with workspace.held():
        workspace.check(Record({"command": "report", "results": hashlib.sha256(as_json(data)).hexdigest()}, {}))
        for name, content in {"results.json": as_json(data), **report_files(data)}.items():
            workspace.write_once(name, content)
    return _judged(data, given)


def _judged(results: Results, options: Options) -> Results:
    if options.fail_under is not None and (found := shortfalls(results, options.fail_under)):
        raise QualityError("; ".join(found), results)
    return results


BY_NAME: dict[str, Callable[..., Any]] = {
    "convert": convert,
    "calibrate": calibrate_to_folder,
    "patch": patch_to_folder,
    "train": train,
    "eval": evaluate,
    "report": report,
}
