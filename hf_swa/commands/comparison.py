"""The evaluation stage of a job: the same questions, before and after."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from .. import machine
from ..data.corpus import prose
from ..errors import InputError
from ..evaluation import summary
from ..evaluation.measure import measure
from ..evaluation.needle import DEPTHS, SHORT_STEM, STEM, build_haystacks
from ..families import kv_heads
from .job import Job
from .source import Source
from .workspace import as_json

SECONDS = 200
PASSES = 3.5  # forward passes over each length for one question in each cell: before, after and the controls


class Comparison:
    """Making it checks its inputs; `run` does the work."""

    def __init__(self, job: Job, base: Source) -> None:
        self.job, self.base = job, base
        options, source = job.options, job.source
        unit = max(job.start.window, 64)
        lengths = options.lengths or sorted({min(unit * times, source.context) for times in (2, 4, 8, 16)})
        if not options.lengths:
            lengths[-1] = max(lengths[-1], min(2 * job.unaffected, source.context))
        job.check_length("the longest of lengths", lengths[-1])
        if base.context < lengths[-1]:
            raise InputError(f"{base.path} takes only {base.context} tokens; choose shorter lengths")
        if job.data and len(prose(job.data.held_out, source.tokenizer)) <= job.unaffected + 1:
            raise InputError(f"the part of {options.data} that is held out for evaluation is shorter than the window")

        def fits(length: int, stem: str) -> bool:
            return length > 0 and bool(build_haystacks(source.tokenizer, [0], length, 16, options.seed, stem))

        self.stem = STEM if fits(lengths[-1], STEM) else SHORT_STEM
        self.lengths = [length for length in lengths if fits(length, self.stem)]
        if not self.lengths or (options.lengths and self.lengths != lengths):
            raise InputError(f"a length of {lengths[0]} tokens is too short to hold a needle and its question")
        self.harness = None
        if options.tasks:
            from ..evaluation.harness import Harness

            self.harness = Harness(options.tasks, options.include_path, options.limit, options.num_fewshot)

    def run(self, load_after: Callable[[], Any], settings: dict[str, Any]) -> summary.Results:
        """Measure both sides, and write the results and the report."""
        from ..evaluation.report import report_files

        job, options, config = self.job, self.job.options, self.job.source.config
        each = PASSES * sum(self.lengths) * job.machine["seconds_per_token"]
        samples = options.samples or machine.affordable(SECONDS, each, least=4, most=16)
        results = {
            "format_version": summary.FORMAT_VERSION,
            "model": {
                "name": self.base.name,
                "on_hub": self.base.on_hub,
                "layers": config.num_hidden_layers,
                "kv_heads": kv_heads(config),
            },
            "pattern": job.pattern.to_dict(),
            "settings": {
                **settings,
                "text": "held-out text from --data" if job.data else summary.OWN_SAMPLES,
                "lengths": self.lengths,
                "needle": self.stem.format("PLACE").strip() + " NUMBER.",
                "depths": list(DEPTHS),
                "samples": samples,
                "seed": options.seed,
                "dtype": job.machine["dtype"],
            },
            "environment": job.workspace.stage("environment", self._environment),
            "before": self._side("before", lambda: job.load(self.base, exact=True), samples),
            "after": self._side("after", load_after, samples),
        }
        results["summary"] = summary.summarize(results)
        for name, data in {"results.json": as_json(results), **report_files(results)}.items():
            job.workspace.write_once(name, data)
        return results

    def _environment(self) -> dict[str, str]:
        from .. import __version__

        libraries = {name: version(name) for name in ("transformers", "torch", "peft", "lm_eval")}
        return {"hardware": machine.describe(self.job.device), "hf_swa": __version__, **libraries}

    def _side(self, side: str, load: Callable[[], Any], samples: int) -> dict[str, Any]:
        job, tokenizer = self.job, self.job.source.tokenizer

        def built_in() -> dict[str, Any]:
            text = prose(job.corpus(self.base).held_out, tokenizer).tolist()
            grid = {n: build_haystacks(tokenizer, text, n, samples, job.options.seed, self.stem) for n in self.lengths}
            return measure(load(), tokenizer, grid, text, job.unaffected, side)

        def tasks() -> dict[str, Any]:
            max_length = min(max(self.lengths[-1], 8192), job.source.context)
            return self.harness.run(load(), tokenizer, max_length, job.unaffected) if self.harness else {}

        return {**job.workspace.stage(side, built_in), "tasks": job.workspace.stage(f"{side}-tasks", tasks)}
