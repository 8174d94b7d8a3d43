"""`eval`: the same questions for the unpatched model and for each variant."""

import functools
import math
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..console import progress, say
from ..errors import InputError
from ..evaluation.cost import cost
from ..evaluation.grid import KINDS
from ..evaluation.perplexity import by_position, perplexity
from ..evaluation.reading import Reader
from ..evaluation.report import PICTURES
from ..evaluation.results import Results, read_results, summarize
from ..evaluation.summary import as_text
from ..hf import fingerprint
from ..hf.config import BASE_KEY
from ..hf.files import read_json, stored_weights, weights_digest
from ..hub.licence import licence_of
from ..hub.source import ModelSource
from ..models.context import contexts
from ..planning import machine
from ..planning.footprint import kv_shape
from ..spec import formats
from ..spec.pattern import Pattern
from ..spec.serving import Card
from .calibrate import choose_pattern
from .eval_prompts import PromptStages, lazy_reader
from .eval_spec import HARNESS_OPTIONS, SEGMENTS, EvalSpec
from .job import Job
from .options import ONLY_REPORT
from .output import WORK, Location, as_json, read_record, written
from .patterns import Variant
from .report import check_quality, write_report

SHORT_CONTEXT = 1024  # with only longer lengths, this one is measured too, to set the threshold
# The flags that leave the needle grid and the perplexities as they are.
ONLY_HARNESS = {"tasks", "include_path", "task_metadata", "task_batch_size", "max_length", *HARNESS_OPTIONS} - {
    "apply_chat_template"
}
ONLY_PROMPTS = {"prompts", "max_new_tokens", "max_prompts"}
Stage = Callable[..., Any]
Cell = tuple[str, int, int]  # a task, a length and how many samples


def evaluate(model: Location, *, out: Location, **options: Any) -> Results:
    """Measure a model, with and without its patterns, and write the report to `out`. Returns `results.json`."""
    job = Job("eval", out, model, options)
    base = ModelSource(job.options.base) if job.options.base else _recorded_base(job.source)
    spec, variants = EvalSpec(job, base), job.variants
    with job.running(spec):
        set_aside_stale_results(job, spec)
        if spec.has_own_variant:
            pattern = choose_pattern(job) if job.patches else None
            name = job.source.name if pattern == job.source.pattern else f"window {job.start.window}"
            variants = [Variant(name, job.source, pattern), *variants]
        before = "the same weights, unpatched" if base is job.source else base.name
        results = measure(job, spec, variants, {"before": before, "after": variants[0].name} if variants else {})
        write_report(job.output, results)
    return check_quality(results, job.options.fail_under)


def run(**arguments: Any) -> str:
    return written(as_text(evaluate(**arguments)), arguments["out"])


def _recorded_base(source: ModelSource) -> ModelSource:
    """What a patched checkpoint was made from: as its folder records it, or else as its config does."""
    if source.pattern and (record := read_record(Path(source.path))):
        made_by = record.job
        if Path(made_by["model"]).is_absolute() and not Path(made_by["model"]).exists():
            raise InputError(f"the model to compare with is not at {made_by['model']}; say where it is with --base")
        base = ModelSource(made_by["model"], made_by["model_version"])
        if not (base.on_hub or _is_unchanged(base, Path(source.path), made_by["model_version"])):
            raise InputError(
                f"{base.path} has changed since {source.name} was made from it; say what to compare with in --base"
            )
        return base
    origin = getattr(source.config, BASE_KEY, None)
    return ModelSource(origin["name"], origin["revision"]) if origin else source


def _is_unchanged(base: ModelSource, made: Path, stamp: str) -> bool:
    """By its content. Without a record of that, by the dates of its files or the weights that were measured."""
    folder = base.folder()
    if (path := made / WORK / "source.json").is_file():
        return read_json(path) == fingerprint.content(folder)
    if base.fingerprint() == stamp:
        return True
    measured = (made / "results.json").is_file() and read_results(made)["before"].get("weights")
    return bool(stored_weights(folder)) and measured == weights_digest(folder)


def set_aside_stale_results(job: Job, spec: EvalSpec) -> None:
    """Stages are never mixed with those on another text, such as an earlier release or another Python had."""
    output, changed = job.output, job.changed
    stages = ["side-*", "curve-*", "prompts-*", "model", "versions", "text"]
    if not (output.previous and job.processes.is_main):
        return
    is_same = output.is_done("text") and output.result("text") == spec.text_digest
    if is_same and changed <= ONLY_HARNESS | ONLY_PROMPTS | ONLY_REPORT | {"rivals"}:
        stages = ["side-*-lm-eval-*"] * bool(changed & ONLY_HARNESS) + ["prompts-*"] * bool(changed & ONLY_PROMPTS)
    files = ["README.md"] * (job.command == "convert") + ["report.html", *PICTURES, "results.json"]
    if folder := output.forget(stages, files * bool(changed)):
        say(f"Evaluating again, with a different {', '.join(sorted(changed))}. The last results are in {folder}")
    output.claim()


def compared(job: Job, spec: EvalSpec, variants: list[Variant], settings: dict[str, Any]) -> Results:
    """Ask the unpatched model and each variant the same questions."""
    results = _Evaluator(job, spec).results(_with_distinct_names(variants), settings)
    return results | {"summary": summarize(results)}


def measure(job: Job, spec: EvalSpec, variants: list[Variant], settings: dict[str, Any], **more: Any) -> Results:
    """Write `results.json`, with `more` keys if there are any."""
    if not (job.output.path / "results.json").exists():
        job.output.write_once("results.json", as_json(compared(job, spec, variants, settings) | more))
    return read_results(job.output.path)


class _Evaluator:
    """Each measurement is a stage of its own, so an interrupted run loses at most one."""

    def __init__(self, job: Job, spec: EvalSpec) -> None:
        self.job, self.spec, self.base = job, spec, spec.base
        self.text = spec.text
        job.output.stage("text", lambda: spec.text_digest)

    def results(self, variants: list[Variant], settings: dict[str, Any]) -> Results:
        job, before = self.job, Variant(self.base.name, self.base, None)
        sides = [self._side(f"side-{index}", side) for index, side in enumerate([before, *variants])]
        rivals = [self._rival(f"side-rival-{index}", rival) for index, rival in enumerate(self.spec.rivals)]
        prompts = PromptStages(job, self.spec).results(variants, self.spec.rivals) if self.spec.prompts else None
        chosen = {"samples": self.spec.samples, "tokens_of_text": len(self.text), "dtype": job.dtype}
        chosen |= {"effort": job.options.effort, "weights": "4-bit (NF4)" if job.options.load_in_4bit else None}
        return {
            "format_version": formats.RESULTS.version,
            "model": job.output.stage("model", self._model),
            "pattern": sides[1]["pattern"] if variants else None,
            "settings": settings | self.spec.settings() | chosen,
            "environment": job.output.stage("versions", self._environment),
            "before": sides[0],
            "after": sides[1] if variants else None,
            "variants": sides[2:],
            "rivals": rivals,
            "prompts": prompts,
            "by_position": self._curves(before, variants),
            **({"serving": self._serving(self.spec.card, variants[0])} if self.spec.card else {}),
        }

    def _serving(self, card: Card, variant: Variant) -> dict[str, Any]:
        """The requests that vLLM has room for."""
        base, length = self.base, self.job.options.kv_length or self.spec.longest
        held = functools.partial(card.requests, kv_shape(base.spec, base.config), base.config.model_type, length=length)
        rivals = [held(rival.pattern) for rival in self.spec.rivals]
        counts = {"before": held(None), "after": held(variant.pattern), "rivals": rivals}
        return {"card_bytes": card.memory, "ranks": card.ranks, "length": length, **counts}

    def _model(self) -> dict[str, Any]:
        base, config = self.base, self.base.config
        return {
            "name": base.name,
            "on_hub": base.on_hub,
            "revision": base.fingerprint() if base.on_hub else None,
            "license": licence_of(base.path),
            **(_shape(self.job.source) if self.job.patches else {}),
            **dict(zip(("advertised_context", "trained_context"), contexts(config), strict=True)),
        }

    def _environment(self) -> dict[str, str]:
        libraries = {name: version(name) for name in ("transformers", "torch", "peft", "lm_eval")}
        ours = {"hf_swa": __version__, "python": platform.python_version()}
        return {"hardware": machine.describe(self.job.device), **ours, **libraries}

    def _stages(self, key: str, side: Variant) -> Stage:
        """Each is given a reader of the side's model."""
        reader = lazy_reader(self.job, side)

        def stage(name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
            return self.job.output.stage(f"{key}-{name}", torch.no_grad()(lambda: compute(reader(), *arguments)))

        return stage

    def _basics(self, stage: Stage, side: Variant, cells: list[Cell], kinds: tuple[str, ...]) -> dict[str, Any]:
        """What is measured of rivals too."""
        spec, source = self.spec, side.source
        measured: dict[str, Any] = {"name": side.name, "pattern": side.pattern and side.pattern.to_dict()}
        asked = self.text, math.inf if source.outruns_context else source.context, kinds
        total = sum(length * samples for _, length, samples in cells)
        with progress(f"Needle grid, {side.name}", "token", total=total) as bar:
            for task, length, samples in cells:
                records = stage(f"{task}-{length}", spec.grid.measure, task, length, samples, *asked)
                measured |= {kind: measured.get(kind, []) + records[kind] for kind in kinds}
                bar.update(length * samples)
        pieces = self.base.tokenizer, spec.pieces, spec.longest, spec.skipped, SEGMENTS
        kv = source.known_spec and kv_shape(source.spec, source.config)
        stated = dict.fromkeys([spec.longest, self.job.options.kv_length or spec.longest])
        return measured | {
            "perplexity": stage("perplexity", perplexity, *pieces),
            "cache_bytes": [{"length": n, "bytes": kv.allocated(side.pattern, n)} for n in stated if kv],
        }

    def _spot(self, tasks: list[str]) -> list[Cell]:
        return [(task, self.spec.longest, self.spec.spot_samples) for task in tasks]

    def _rival(self, key: str, side: Variant) -> dict[str, Any]:
        cells = self._spot(self.spec.tasks + self.spec.spot_checks)
        return self._basics(self._stages(key, side), side, cells, ("needle",))

    def _side(self, key: str, side: Variant) -> dict[str, Any]:
        spec, source, stage = self.spec, side.source, self._stages(key, side)
        takes_any = side.pattern and source.spec.is_endless(side.pattern) and source.outruns_context
        limit = None if takes_any else source.context
        lengths = [length for length in spec.lengths if length <= (limit or length)]
        short = [SHORT_CONTEXT] * (lengths[0] > SHORT_CONTEXT)
        cells = [(task, length, spec.samples) for length in short + lengths for task in spec.tasks]
        measured = self._basics(stage, side, cells + self._spot(spec.spot_checks), KINDS)
        costs = [stage(f"cost-{n}", cost, (self.text * (n // len(self.text) + 1))[:n]) for n in lengths]
        names = self.job.options.tasks or []
        tasks = [stage(f"lm-eval-{i}", self._lm_eval, name, side.pattern) for i, name in enumerate(names)]
        return measured | {
            "limit": limit,
            "shape": _shape(source) if side.pattern else None,
            "weights": weights_digest(source.folder()),
            "kv_bytes": costs[lengths.index(spec.longest)]["kv_bytes"],
            "cost": costs,
            "tasks": {name: values for each in tasks for name, values in each.items()},
        }

    def _lm_eval(self, reader: Reader, name: str, pattern: Pattern | None) -> dict[str, Any]:
        options = self.job.options
        given = {key: value for key in HARNESS_OPTIONS if (value := getattr(options, key)) is not None}
        sizes = self.spec.max_length, options.task_batch_size or 1, pattern.window + pattern.sinks if pattern else 0
        return self.spec.harness.run(name, reader.model, *sizes, **given)

    def _curves(self, before: Variant, variants: list[Variant]) -> dict[str, Any]:
        """The unpatched weights with full attention, a bare window and a window with sinks; then the variants."""
        job, curves = self.job, [before._replace(name="full attention")]
        if first := next((variant.pattern for variant in variants if variant.pattern), None):
            curves.append(Variant("window", self.base, Pattern(first.window, 0)))
            curves.append(Variant("window + sinks", self.base, Pattern(first.window, first.sinks or 4)))
        curves += [variant for variant in variants if variant[1:] not in [curve[1:] for curve in curves]]
        text = self.text[: job.options.stream_length or 2 * self.spec.longest]

        def points(curve: Variant) -> list[dict[str, float]]:
            reader, source, context = lazy_reader(job, curve)(), curve.source, curve.source.context
            limit = context * 5 // 4 if source.outruns_context else context if reader.continues else self.spec.longest
            endless = curve.pattern and source.spec.is_endless(curve.pattern)
            return by_position(reader, self.base.tokenizer, text, None if endless else limit)

        return {
            curve.name: job.output.stage(f"curve-{index}", functools.partial(points, curve))
            for index, curve in enumerate(_with_distinct_names(curves))
        }


def _shape(source: ModelSource) -> dict[str, Any]:
    spec, heads = source.spec, kv_shape(source.spec, source.config).heads
    return {"layers": len(heads), "softmax_layers": spec.softmax_layers, "kv_heads": max(heads), "stored_heads": heads}


def _with_distinct_names(variants: list[Variant]) -> list[Variant]:
    names = [variant.name for variant in variants]
    return [
        variant._replace(name=f"{variant.name} ({index + 1})") if names.count(variant.name) > 1 else variant
        for index, variant in enumerate(variants)
    ]
