"""The commands, as Python functions. `model` is a Hub id or a folder; `options` are the flags, with underscores."""

import os
from pathlib import Path
from typing import Any

from ..checkpoint.card import model_card
from ..errors import InputError
from ..evaluation.summary import Results
from ..patching import patch
from ..pattern import Pattern
from .adaptation import Adaptation
from .comparison import Comparison
from .job import Job
from .recipes import with_recipe
from .source import Source
from .workspace import as_json, recorded_job

Location = str | os.PathLike[str]


def convert(
    model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any
) -> Results | None:
    """Calibrate, patch, adapt with LoRA, save to `out`, and evaluate the saved files.

    Returns the content of `results.json`; under `accelerate launch`, on the main process only.
    """
    job = Job("convert", out, *with_recipe("convert", model, recipe, options))
    adaptation, comparison = Adaptation(job), Comparison(job, job.source)
    adaptation.run()
    if not job.processes.is_main:
        return None
    saved = Source(job.workspace.out)
    settings = {"calibration_steps": job.calibration_steps, **adaptation.settings}
    results = comparison.run(lambda: patch(job.load(saved, exact=True), saved.pattern), settings)
    job.workspace.write_once("README.md", model_card(results).encode())
    return results


def calibrate_to_folder(model: Location, *, out: Location, **options: Any) -> Pattern:
    """Choose the full heads, and write `pattern.json` and `scores.json` to `out`."""
    job = Job("calibrate", out, model, options)
    job.workspace.write_once("pattern.json", as_json(job.pattern.to_dict()))
    return job.pattern


def patch_to_folder(model: Location, *, out: Location, **options: Any) -> Pattern:
    """Save the model with a pattern and unchanged weights."""
    job = Job("patch", out, model, options)
    job.save()
    return job.pattern


def train(model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any) -> Pattern:
    """Adapt the model to a pattern with LoRA, and save it merged. `model` may be a recipe. Returns the pattern."""
    job = Job("train", out, *with_recipe("train", model, recipe, options))
    Adaptation(job).run()
    return job.pattern


def evaluate(model: Location, *, out: Location, **options: Any) -> Results:
    """Measure a model with and without a pattern, and write the report to `out`. Returns `results.json`."""
    job = Job("eval", out, model, options)
    made_by = recorded_job(Path(job.source.path)) if job.source.pattern else None
    name = job.options.base or (made_by and made_by["model"])
    if name and Path(name).is_absolute() and not Path(name).exists():
        raise InputError(f"the model to compare with is not at {name}; say where it is with --base")
    base = Source(name) if name else job.source
    if base.tokenizer.get_vocab() != job.source.tokenizer.get_vocab():
        raise InputError(f"{base.path} has another tokenizer than {job.source.path}, so they cannot be compared")
    settings = {"before": "the same weights, unpatched" if base is job.source else base.name, "after": job.source.name}
    return Comparison(job, base).run(lambda: patch(job.load(), job.pattern), settings)
