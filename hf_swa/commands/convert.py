"""`convert`: every stage, in order."""

from typing import Any

from ..errors import QualityError
from ..evaluation.keeping import failure
from ..evaluation.results import Results
from ..evaluation.summary import as_text
from ..hub.card import model_card
from ..hub.source import ModelSource
from ..spec.pattern import Pattern
from .calibrate import choose_pattern
from .eval_spec import EvalSpec
from .evaluate import compared, measure, set_aside_stale_results
from .job import Job
from .output import Location, written
from .patch import save_checkpoint
from .patterns import Variant
from .recipes import with_recipe
from .report import check_quality, write_report
from .search import SearchSpec
from .train import TrainSpec, train_lora


def convert(
    model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any
) -> Results | None:
    """Calibrate, patch, adapt with LoRA, save to `out`, and evaluate the saved files.

    `model` is a Hub id, a folder or a recipe, and `options` are the command's flags, with underscores.
    With `keep`, or a `kv_budget` and no window, it searches for the pattern; a `QualityError` says that none passed.
    Returns the content of `results.json`; under `accelerate launch`, on the main process only.
    """
    job = Job("convert", out, *with_recipe("convert", model, recipe, options))
    training, evaluation = TrainSpec(job), EvalSpec(job, base=job.source)
    search = job.space and SearchSpec(job, job.space, evaluation)
    stages = (training, evaluation, search) if search else (training, evaluation)
    with job.running(*stages):  # a stage that `out` already holds is not run again
        set_aside_stale_results(job, evaluation)
        if search:
            found = search.run(lambda: compared(job, evaluation, [_converted(out)], {}))
            pattern, settings = Pattern.from_dict(found["pattern"]), found["settings"]
            more = {"search": found["search"]}
        else:
            pattern, settings, more = choose_pattern(job), training.settings, {}
        adapter = train_lora(job, training, pattern)
        if not job.processes.is_main:
            return None
        save_checkpoint(job, pattern, adapter)
        results = measure(job, evaluation, [saved := _converted(out)], settings, **more)
        write_report(job.output, results)
        card = model_card(
            pattern, results["model"], results, left_out=saved.source.left_out, model_type=job.source.config.model_type
        )
        job.output.write_once("README.md", card.encode())
    if search and (reason := failure(results["search"])):
        raise QualityError(reason, results)
    return check_quality(results, job.options.fail_under)


def _converted(out: Location) -> Variant:
    return Variant("converted", saved := ModelSource(out), saved.pattern)


def run(**arguments: Any) -> str:
    results = convert(**arguments)
    return written(results and as_text(results), arguments["out"])
