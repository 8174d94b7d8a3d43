"""The evaluation stage of a job: the same questions for the unpatched model and for each variant."""

import functools
import gc
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from tqdm.auto import tqdm

from .. import __version__, machine
from ..checkpoint.card import licence_of
from ..checkpoint.saving import weights_digest
from ..data.corpus import prose
from ..data.tasks import TASKS, USER_TASKS
from ..errors import InputError
from ..evaluation.cost import cost
from ..evaluation.grid import KINDS, Grid
from ..evaluation.perplexity import by_position, perplexity
from ..evaluation.reading import Reader
from ..evaluation.report import report_files
from ..evaluation.results import FORMAT_VERSION, OWN_SAMPLES, Results, read_results, summarize
from ..families import contexts, has_rotary, is_endless, kv_heads, softmax_layers
from ..patching import patch
from ..pattern import Pattern
from .job import Job
from .questions import design_of, task_names
from .request import Variant
from .source import Source
from .workspace import as_json

SECONDS = {"convert": 200, "eval": 600}
SHORT_CONTEXT = 1024  # with only longer lengths, this one is measured too, to set the threshold
LONGEST, SEGMENTS = 2**22, 4
HARNESS_OPTIONS = ("limit", "num_fewshot", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")


class Comparison:
    """Making it checks its inputs; `run` does the work."""

    def __init__(self, job: Job, base: Source) -> None:
        self.job, self.base = job, base
        options, tokenizer = job.options, base.tokenizer
        sources = [base, job.source, *(variant.source for variant in job.variants)]
        if other := next((each for each in sources if each.tokenizer.get_vocab() != tokenizer.get_vocab()), None):
            raise InputError(f"{base.path} has another tokenizer than {other.path}, so they cannot be compared")
        if options.apply_chat_template and not tokenizer.chat_template:
            raise InputError(f"apply_chat_template needs a chat template, and {base.name} has none")
        self.context = context = min(source.context for source in sources)
        unit = max(job.start.window, 64)
        self.lengths = options.lengths or sorted({min(unit * times, context) for times in (2, 4, 8, 16)})
        if not options.lengths:
            self.lengths[-1] = max(self.lengths[-1], min(2 * job.unaffected, context))
        if self.lengths[-1] > LONGEST:
            raise InputError(f"lengths must be at most {LONGEST:,}, got {self.lengths[-1]:,}")
        self.longest = max((length for length in self.lengths if length <= context), default=self.lengths[0])
        job.check_length("the longest of lengths", self.longest, context)
        self.design = design_of(options, tokenizer, job.start.window, job.cases)
        self.tasks = task_names(options, self.design, job.command)
        self.chat = bool(tokenizer.chat_template) and options.apply_chat_template is not False
        self.grid = Grid(tokenizer, self.design, self.chat, options.seed, self.lengths[0])
        if not self.grid.fits("multikey", self.lengths[0] if options.lengths else self.longest):
            raise InputError(f"a length of {self.lengths[0]} tokens is too short to hold a needle and its question")
        if not self.grid.fits(self.tasks[0], self.longest) and self.tasks[0] in USER_TASKS:
            raise InputError(f"your {self.tasks[0]} cannot fit in {self.longest} tokens; give longer --lengths")
        held_out = len(prose(job.data.held_out, tokenizer)) if job.data else 0
        if job.data and held_out <= job.unaffected + 1:
            raise InputError(f"the part of {options.data} that is held out for evaluation is shorter than the window")
        if (options.stream_length or 0) > held_out:
            raise InputError(f"stream_length needs that many held-out tokens of --data, and there are {held_out:,}")
        self.max_length = options.max_length or min(max(self.longest, 8192), context)
        if self.max_length > context:
            raise InputError(f"max_length must be within the model's context ({context}), got {self.max_length}")
        if options.tasks:
            from ..evaluation.harness import Harness

            self.harness = Harness(options.tasks, tokenizer, options.include_path, options.task_metadata or {})
            self.harness.check(self.max_length, options.num_fewshot)

    def run(self, variants: list[Variant], settings: dict[str, Any]) -> Results:
        """Measure every side, and write the results and the report."""
        job, before = self.job, Variant(self.base.name, self.base, None)
        if not (job.workspace.out / "results.json").exists():
            variants = _with_distinct_names(variants)
            self.samples = job.options.samples or self._affordable_samples(1 + len(variants))
            sides = [self._side(f"side-{index}", side) for index, side in enumerate([before, *variants])]
            results = {
                "format_version": FORMAT_VERSION,
                "model": job.workspace.stage("model", self._model),
                "pattern": sides[1]["pattern"] if variants else None,
                "settings": settings | self._settings(),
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
        passes = sides * sum((TASKS | USER_TASKS)[task].passes for task in self.tasks)
        each = passes * sum(self.lengths) * self.job.machine["seconds_per_token"]
        return machine.affordable(SECONDS[self.job.command], each, least=4, most=16)

    def _model(self) -> dict[str, Any]:
        base, config = self.base, self.base.config
        return {
            "name": base.name,
            "on_hub": base.on_hub,
            "revision": base.fingerprint() if base.on_hub else None,
            "license": licence_of(base.path),
            **(
                _shape(config)
                if self.job.patches and base.config.model_type == self.job.source.config.model_type
                else {}
            ),
            **dict(zip(("advertised_context", "trained_context"), contexts(config), strict=True)),
        }

    def _settings(self) -> dict[str, Any]:
        options, design = self.job.options, self.design
        harness = {name: getattr(options, name) for name in (*HARNESS_OPTIONS, "task_metadata") if options.tasks}
        return harness | {
            "text": "held-out text from --data" if self.job.data else OWN_SAMPLES,
            "tokens_of_text": len(self.text),
            "needle_tasks": self.tasks,
            "questions_in_file": len(design.documents) or None,
            "lengths": self.lengths,
            "depths": list(design.depths),
            "samples": self.samples,
            "prompts": "terse" if self.grid.wording.terse else "chat template" if self.chat else "plain text",
            "distractors": design.distractors,
            "hops": design.hops,
            "hop_distance": design.hop_distance or f"{design.window // 2}, or less in short texts",
            **{name: getattr(options, name) for name in ("needle", "question", "answer")},
            "threshold": options.threshold or 0.9,
            "seed": options.seed,
            "dtype": self.job.machine["dtype"],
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
            return job.workspace.stage(f"{key}-{name}", lambda: compute(reader(), *arguments))

        limit = (
            None if side.pattern and is_endless(config, side.pattern) and has_rotary(config) else side.source.context
        )
        lengths = [length for length in self.lengths if length <= (limit or length)]
        short = [SHORT_CONTEXT] * (lengths[0] > SHORT_CONTEXT)
        cells = [(task, length) for length in short + lengths for task in self.tasks]
        measured: dict[str, Any] = {
            "name": side.name,
            "pattern": side.pattern and side.pattern.to_dict(),
            "limit": limit,
            "shape": _shape(config) if side.pattern else None,
            "weights": weights_digest(side.source.folder()),
        }
        with tqdm(total=sum(length for _, length in cells), desc=f"Needle grid, {side.name}", unit="token") as bar:
            for task, length in cells:
                records = stage(f"{task}-{length}", self.grid.measure, task, length, self.samples, self.text)
                measured |= {kind: measured.get(kind, []) + records[kind] for kind in KINDS}
                bar.update(length)
        pieces = self.base.tokenizer, self.text, self.longest, job.unaffected, SEGMENTS
        costs = [stage(f"cost-{n}", cost, (self.text * (n // len(self.text) + 1))[:n]) for n in lengths]
        tasks = [
            stage(f"lm-eval-{i}", self._lm_eval, name, side.pattern) for i, name in enumerate(job.options.tasks or [])
        ]
        return measured | {
            "perplexity": stage("perplexity", perplexity, *pieces),
            "kv_bytes": costs[lengths.index(self.longest)]["kv_bytes"],
            "cost": costs,
            "tasks": {name: values for each in tasks for name, values in each.items()},
        }

    def _lm_eval(self, reader: Reader, name: str, pattern: Pattern | None) -> dict[str, Any]:
        options = self.job.options
        given = {key: value for key in HARNESS_OPTIONS if (value := getattr(options, key)) is not None}
        sizes = self.max_length, options.task_batch_size or 1, pattern.window + pattern.sinks if pattern else 0
        return self.harness.run(name, reader.model, *sizes, **given)

    def _curves(self, before: Variant, variants: list[Variant]) -> dict[str, Any]:
        """The unpatched weights with full attention, a bare window and a window with sinks; then the variants."""
        job, curves = self.job, [before._replace(name="full attention")]
        if first := next((variant.pattern for variant in variants if variant.pattern), None):
            curves.append(Variant("window", self.base, Pattern(first.window, 0)))
            curves.append(Variant("window + sinks", self.base, Pattern(first.window, first.sinks or 4)))
        curves += [variant for variant in variants if variant[1:] not in [curve[1:] for curve in curves]]
        text = self.text[: job.options.stream_length or 2 * self.longest]

        def points(curve: Variant) -> list[dict[str, float]]:
            reader, config, context = self._reader(curve)(), curve.source.config, curve.source.context
            limit = context * 5 // 4 if has_rotary(config) else context if reader.continues else self.longest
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
