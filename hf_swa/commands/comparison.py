"""The evaluation stage of a job: the same questions for the unpatched model and for each variant."""

import functools
import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..adapt import machine
from ..data.corpus import prose
from ..data.tasks import TASKS, USER_TASKS
from ..evaluation.cost import cost
from ..evaluation.grid import KINDS
from ..evaluation.perplexity import by_position, perplexity
from ..evaluation.reading import Reader
from ..evaluation.report import PICTURES, report_files
from ..evaluation.results import FORMAT_VERSION, Results, read_results, summarize
from ..hf.files import weights_digest
from ..hf.patching import patch
from ..hub.licence import licence_of
from ..models.families import contexts, has_rotary, is_endless, kv_heads, softmax_layers
from ..spec.pattern import Pattern
from ..spec.progress import progress, say
from .exam import HARNESS_OPTIONS, Exam
from .job import Job
from .request import Variant
from .source import Source
from .workspace import as_json

SHORT_CONTEXT = 1024  # with only longer lengths, this one is measured too, to set the threshold
SEGMENTS = 4
# The flags that leave the needle grid and the perplexities as they are.
ONLY_HARNESS = {"tasks", "include_path", "task_metadata", "task_batch_size", "max_length", *HARNESS_OPTIONS} - {
    "apply_chat_template"
}


class Comparison:
    """Making it checks its inputs; `run` does the work."""

    def __init__(self, job: Job, base: Source) -> None:
        self.job, self.base, self.samples = job, base, job.options.samples or job.effort.samples
        if job.data:
            job.data = job.data.without(job.seen(base, *(variant.source for variant in job.variants)))
        self.exam = Exam(job, base)
        job.identity |= {  # files count by their content, or by their size and date
            "questions": hashlib.sha256(as_json(job.cases)).hexdigest() if job.cases else None,
            "variants": [[source.fingerprint(), repr(pattern)] for _, source, pattern in job.variants] or None,
            "base": None if base is job.source else [base.path, base.fingerprint()],
            "include_path": self._digest(Path(job.options.include_path)) if job.options.include_path else None,
            "tasks": [*job.options.tasks, self.exam.harness.digest()] if job.options.tasks else None,
        }

    def _digest(self, folder: Path) -> str:
        """Of the tasks' definitions and code. Their documents are in the harness's own digest."""
        out = self.job.workspace.out.absolute()
        files = (path for path in sorted(folder.absolute().rglob("*")) if out not in path.parents and path.is_file())
        texts = (path for path in files if path.suffix in ("", ".yaml", ".yml", ".py") and path.stat().st_size < 2**24)
        return hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in texts)).hexdigest()

    @property
    def _changes_text(self) -> bool:
        """The model's own samples are the base's, and their length follows the window."""
        return bool(self.job.changed & {"base", "window", "sinks"})

    def workload(self) -> dict[str, Any]:
        job, exam, options = self.job, self.exam, self.job.options
        if not job.processes.is_main or ((job.workspace.out / "results.json").exists() and not job.changed):
            return {}
        own = job.patches or self.base is not job.source
        sources = [self.base, *[job.source] * own, *(variant.source for variant in job.variants)]
        count, length = job.sample_size
        on_data = job.data and exam.on_data and sum(len(document.ids) for document in job.data.held_out)
        return {
            "documents": count * (not on_data and (self._changes_text or not job.workspace.is_done("samples"))),
            "sides": tuple(source.config for source in sources),
            "lengths": tuple(exam.lengths),
            "readings": self.samples * sum((TASKS | USER_TASKS)[task].passes for task in exam.tasks),
            "text_length": on_data or count * length // 4,
            "stream_length": options.stream_length,
            "max_length": exam.max_length * bool(options.tasks),
            "task_batch_size": options.task_batch_size or 1,
        }

    def forget_what_changed(self) -> None:
        """Earlier results move aside. Format 1 asked other questions, so its stages are never mixed with today's."""
        workspace, changed = self.job.workspace, self.job.changed
        stages = ["side-*", "curve-*", "model", "versions"]
        if not (workspace.previous and self.job.processes.is_main):
            return
        if workspace.previous.chosen and changed <= ONLY_HARNESS | {"threshold"}:
            stages = ["side-*-lm-eval-*"] * bool(changed & ONLY_HARNESS)
        stages += ["samples"] * self._changes_text
        files = ["README.md"] * (self.job.command == "convert") + ["report.html", *PICTURES, "results.json"]
        if folder := workspace.forget(stages, files * bool(changed)):
            say(f"Evaluating again, with a different {', '.join(sorted(changed))}. The last results are in {folder}")
        workspace.claim()

    def run(self, variants: list[Variant], settings: dict[str, Any]) -> Results:
        """Measure every side, and write the results and the report."""
        job, before = self.job, Variant(self.base.name, self.base, None)
        if not (job.workspace.out / "results.json").exists():
            variants = _with_distinct_names(variants)
            sides = [self._side(f"side-{index}", side) for index, side in enumerate([before, *variants])]
            chosen = {"samples": self.samples, "tokens_of_text": len(self.text), "dtype": job.dtype}
            chosen |= {"effort": job.options.effort, "weights": "4-bit (NF4)" if job.options.load_in_4bit else None}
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
        corpus = self.job.data if self.job.data and self.exam.on_data else self.job.own_samples(self.base)
        return prose(corpus.held_out, self.base.tokenizer).tolist()

    def _reader(self, side: Variant) -> Callable[[], Reader]:
        """Loads the model if a stage needs it, and after the previous one has been freed."""

        @functools.cache
        def load() -> Reader:
            model = self.job.load(side.source)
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
        with progress(f"Needle grid, {side.name}", "token", total=total) as bar:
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
