"""`calibrate`: choose the KV heads that keep full attention."""

from typing import Any

from ..adapt import calibration
from ..spec.budget import Scores
from ..spec.pattern import Pattern
from .job import Job
from .output import Location, as_json, written


def choose_pattern(job: Job) -> Pattern:
    """If that takes a calibration, its scores go to `scores.json`."""
    if (budget := job.budget) is None:
        return job.start
    if (focus := job.focus) is None:
        return budget.choose(job.given_scores)

    def score() -> dict[str, Any]:
        work = job.training_text(), job.calibration_steps, job.options.seed, job.memory.calibration
        return calibration.score_heads(
            job.load(), job.source.spec, job.source.tokenizer, budget, focus, *work
        ).to_dict()

    with job.processes.main_first():
        scores = job.output.stage("scores", score)
        job.output.write_once("scores.json", as_json(scores))
    return budget.choose(Scores.from_dict(scores))


def run(model: Location, out: Location, **options: Any) -> str:
    job = Job("calibrate", out, model, options)
    with job.running():
        pattern = choose_pattern(job)
        job.output.write_once("pattern.json", as_json(pattern.to_dict()))
    return written(pattern, out)
