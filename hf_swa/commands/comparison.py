"""The evaluation stage of a job: the same questions for the unpatched model and for each variant."""

import functools
import gc
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import __version__, machine
from ..checkpoint.card import licence_of
from ..checkpoint.saving import weights_digest
from ..data.corpus import prose
from ..data.tasks import TASKS, USER_TASKS
from ..evaluation.cost import cost
from ..evaluation.grid import KINDS
from ..evaluation.perplexity import by_position, perplexity
from ..evaluation.reading import Reader
from ..evaluation.report import report_files
from ..evaluation.results import FORMAT_VERSION, Results, read_results, summarize
from ..families import contexts, has_rotary, is_endless, kv_heads, softmax_layers
from ..patching import patch
from ..pattern import Pattern
from .exam import HARNESS_OPTIONS, Exam
from .job import Job
from .request import Variant
from .source import Source
from .workspace import as_json

SECONDS = {"convert": 200, "eval": 600}
SHORT_CONTEXT = 1024  # with only longer lengths, this one is measured too, to set the threshold
SEGMENTS = 4


class Comparison:
    """Making it checks its inputs; `run` does the work."""

    def __init__(self, job: Job, base: Source) -> None:
        self.job, self.base = job, base
        self.exam = Exam(job, base)

    def run(self, variants: list[Variant], settings: dict[str, Any]) -> Results:
        """Measure every side, and write the results and the report."""
        job, before = self.job, Variant(self.base.name, self.base, None)
        if not (job.workspace.out / "results.json").exists():
            variants = _with_distinct_names(variants)
            self.samples = job.options.samples or self._affordable_samples(1 + len(variants))
            sides = [self._side(f"side-{index}", side) for index, side in enumerate([before, *variants])]
            chosen = {"samples": self.samples, "tokens_of_text": len(self.text), "dtype": job.machine["dtype"]}
            results = {
                "format_version": FORMAT_VERSION,
                "model": job.workspace.stage("model", self._model),
                "pattern": sides[1]["pattern"] if variants else None,
                "settings": settings | self.exam.settings() | chosen,
                "environment": job.workspace.stage("versions", self._environment),
                "before": sides[0],
                "after": sides[1] if variants else None,
                "variants": sides[2:],
                "by_position": self._curves(before, variants),
            }
            job.workspace.write_once("results.json", as_json(results | {"summary": summarize(results)}))
        results = read_results(job.workspace.out)
        for name, data in report_files(results).items():
            job.workspace.write_once(name, data)
        return results

    def _affordable_samples(self, sides: int) -> int:
        passes = sides * sum((TASKS | USER_TASKS)[task].passes for task in self.exam.tasks)
        each = passes * sum(self.exam.lengths) * self.job.machine["seconds_per_token"]
        return machine.affordable(SECONDS[self.job.command], each, least=4, most=16)

    def _model(self) -> dict[str, Any]:
        base, config = self.base, self.base.config
        return {
            "name": base.name,
            "on_hub": base.on_hub,
            "revision": base.fingerprint() if base.on_hub else None,
            "license": licence_of(base.path),
            **(_shape(self.job.source.config) if self.job.patches else {}),
            **dict(zip(("advertised_context", "trained_context"), contexts(config), strict=True)),
        }

    def _environment(self) -> dict[str, str]:
        libraries = {name: version(name) for name in ("transformers", "torch", "peft", "lm_eval")}
        return {"hardware": machine.describe(self.job.device), "hf_swa": __version__, **libraries}

    @functools.cached_property
    def text(self) -> list[int]:
        return prose(self.job.corpus(self.base).held_out, self.base.tokenizer).tolist()

    def _reader(self, side: Variant) -> Callable[[], Reader]:
        """Loads the model if a stage needs it, and after the previous one has been freed."""

        @functools.cache
        def load() -> Reader:
            gc.collect()
            model = self.job.load(side.source, exact=True)
            return Reader(patch(model, side.pattern) if side.pattern else model)

        self.text  # noqa: B018 - sampling it loads a model too
        return load

    def _side(self, key: str, side: Variant) -> dict[str, Any]:
        job, reader, config = self.job, self._reader(side), side.source.config

        def stage(name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
            return job.workspace.stage(f"{key}-{name}", torch.no_grad()(lambda: compute(reader(), *arguments)))

        takes_any = side.pattern and is_endless(config, side.pattern) and has_rotary(config)
        limit = None if takes_any else side.source.context
        lengths = [length for length in self.exam.lengths if length <= (limit or length)]
        short = [SHORT_CONTEXT] * (lengths[0] > SHORT_CONTEXT)
        cells = [(task, length) for length in short + lengths for task in self.exam.tasks]
        measured: dict[str, Any] = {
            "name": side.name,
            "pattern": side.pattern and side.pattern.to_dict(),
            "limit": limit,
            "shape": _shape(config) if side.pattern else None,
            "weights": weights_digest(side.source.folder()),
        }
        total = self.samples * sum(length for _, length in cells)
        with tqdm(total=total, desc=f"Needle grid, {side.name}", unit="token") as bar:
            for task, length in cells:
                records = stage(f"{task}-{length}", self.exam.grid.measure, task, length, self.samples, self.text)
                measured |= {kind: measured.get(kind, []) + records[kind] for kind in KINDS}
                bar.update(self.samples * length)
        pieces = self.base.tokenizer, self.text, self.exam.longest, job.unaffected, SEGMENTS
        costs = [stage(f"cost-{n}", cost, (self.text * (n // len(self.text) + 1))[:n]) for n in lengths]
        tasks = [
            stage(f"lm-eval-{i}", self._lm_eval, name, side.pattern) for i, name in enumerate(job.options.tasks or [])
        ]
        return measured | {
            "perplexity": stage("perplexity", perplexity, *pieces),
            "kv_bytes": costs[lengths.index(self.exam.longest)]["kv_bytes"],
            "cost": costs,
            "tasks": {name: values for each in tasks for name, values in each.items()},
        }

    def _lm_eval(self, reader: Reader, name: str, pattern: Pattern | None) -> dict[str, Any]:
        options = self.job.options
        given = {key: value for key in HARNESS_OPTIONS if (value := getattr(options, key)) is not None}
        sizes = self.exam.max_length, options.task_batch_size or 1, pattern.window + pattern.sinks if pattern else 0
        return self.exam.harness.run(name, reader.model, *sizes, **given)

    def _curves(self, before: Variant, variants: list[Variant]) -> dict[str, Any]:
        """The unpatched weights with full attention, a bare window and a window with sinks; then the variants."""
        job, curves = self.job, [before._replace(name="full attention")]
        if first := next((variant.pattern for variant in variants if variant.pattern), None):
            curves.append(Variant("window", self.base, Pattern(first.window, 0)))
            curves.append(Variant("window + sinks", self.base, Pattern(first.window, first.sinks or 4)))
        curves += [variant for variant in variants if variant[1:] not in [curve[1:] for curve in curves]]
        text = self.text[: job.options.stream_length or 2 * self.exam.longest]

        def points(curve: Variant) -> list[dict[str, float]]:
            reader, config, context = self._reader(curve)(), curve.source.config, curve.source.context
            limit = context * 5 // 4 if has_rotary(config) else context if reader.continues else self.exam.longest
            endless = curve.pattern and is_endless(config, curve.pattern)
            return by_position(reader, self.base.tokenizer, text, None if endless else limit)

        return {
            curve.name: job.workspace.stage(f"curve-{index}", functools.partial(points, curve))
            for index, curve in enumerate(_with_distinct_names(curves))
        }


def _shape(config: Any) -> dict[str, int]:
    return {"layers": config.num_hidden_layers, "softmax_layers": softmax_layers(config), "kv_heads": kv_heads(config)}


def _with_distinct_names(variants: list[Variant]) -> list[Variant]:
    names = [variant.name for variant in variants]
    return [
        variant._replace(name=f"{variant.name} ({index + 1})") if names.count(variant.name) > 1 else variant
        for index, variant in enumerate(variants)
    ]
