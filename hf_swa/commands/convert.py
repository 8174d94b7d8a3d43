"""`convert`: every stage, in order."""

from typing import Any

from ..evaluation.results import Results
from ..evaluation.summary import as_text
from ..hub.card import model_card
from ..hub.source import ModelSource
from .calibrate import choose_pattern
from .eval_spec import EvalSpec
from .evaluate import measure, set_aside_stale_results
from .job import Job
from .output import Location, written
from .patch import save_checkpoint
from .patterns import Variant
from .recipes import with_recipe
from .report import check_quality, write_report
from .train import TrainSpec, train_lora


def convert(
    model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any
) -> Results | None:
    """Calibrate, patch, adapt with LoRA, save to `out`, and evaluate the saved files.

    `model` is a Hub id, a folder or a recipe, and `options` are the command's flags, with underscores.
    Returns the content of `results.json`; under `accelerate launch`, on the main process only.
    """
    job = Job("convert", out, *with_recipe("convert", model, recipe, options))
    training, evaluation = TrainSpec(job), EvalSpec(job, base=job.source)
    with job.running(training, evaluation):  # a stage that `out` already holds is not run again
        set_aside_stale_results(job, evaluation)
        pattern = choose_pattern(job)
        adapter = train_lora(job, training, pattern)
        if not job.processes.is_main:
            return None
        save_checkpoint(job, pattern, adapter)
        saved = ModelSource(out)
        results = measure(job, evaluation, [Variant("converted", saved, saved.pattern)], training.settings)
        write_report(job.output, results)
        card = model_card(
            pattern, results["model"], results, left_out=saved.left_out, model_type=saved.config.model_type
        )
        job.output.write_once("README.md", card.encode())
    return check_quality(results, job.options.fail_under)


def run(**arguments: Any) -> str:
    results = convert(**arguments)
    return written(results and as_text(results), arguments["out"])
