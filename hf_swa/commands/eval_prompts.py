"""`--prompts`: the stages that compare each model with the original on the user's own prompts."""

import functools
from collections.abc import Callable

import torch

from ..console import progress, say
from ..data.traffic import Prompt
from ..evaluation import replies
from ..evaluation.intervals import Record
from ..evaluation.reading import Reader
from ..hf.patching import patch
from ..planning import machine
from ..planning.footprint import Footprint, with_slack
from ..runtime.prefill import chunk_tokens
from .eval_spec import EvalSpec
from .job import Job
from .patterns import Variant

EXAMPLES = 5
NOISE = 1e-6  # nats for each token; less is no change
EXCERPT = 80, 320  # the first and the last tokens of a long prompt that the report shows


def lazy_reader(job: Job, side: Variant, dtype: str | None = None) -> Callable[[], Reader]:
    """Loads the model if a stage needs it. It is freed with the function."""

    @functools.cache
    def load() -> Reader:
        model = job.load(side.source, dtype)
        return Reader(patch(model, side.pattern) if side.pattern else model)

    return load


class PromptStages:
    """One stage for each model and prompt. The original's predictions stay in memory, and its replies are stored."""

    def __init__(self, job: Job, spec: EvalSpec) -> None:
        self.job, self.prompts, self.tokenizer = job, spec.prompts, spec.base.tokenizer
        self.original = Variant(spec.base.name, spec.base, None)

    def results(self, variants: list[Variant], rivals: list[Variant]) -> Record:
        records = [self.records(str(index), side) for index, side in enumerate(variants, 1)]
        return {
            "variants": records,
            "rivals": [self.records(f"rival-{index}", rival) for index, rival in enumerate(rivals)],
            "precision": self._precision(),
            "examples": self.job.output.stage("prompts-examples", lambda: self._examples(variants[0], records[0])),
        }

    @functools.cached_property
    def references(self) -> list[replies.Reference]:
        output, reader, found = self.job.output, lazy_reader(self.job, self.original)(), []
        stops = replies.stop_tokens(reader.model, self.tokenizer)
        for index, prompt in enumerate(progress(f"Your prompts, {self.original.name}", "prompt", self.prompts)):
            if output.is_done(name := f"prompts-reply-{index}"):
                prompt = prompt._replace(reply=output.result(name))
            found.append(replies.reference(reader, prompt, stops))
            output.stage(name, lambda: found[-1].reply)
        return found

    def records(self, key: str, side: Variant, dtype: str | None = None) -> list[Record]:
        output, names = self.job.output, [f"prompts-{key}-{index}" for index in range(len(self.prompts))]
        if not all(map(output.is_done, names)):
            work = list(zip(names, self.references, strict=True))  # first, so that one model is loaded at a time
            reader = lazy_reader(self.job, side, dtype)()
            for name, reference in progress(f"Your prompts, {side.name}", "prompt", work):
                output.stage(name, functools.partial(replies.compare, reader, reference))
        return [output.result(name) for name in names]

    def _precision(self) -> list[Record] | None:
        """The original in whichever of bfloat16 and float32 the run does not use, if that fits."""
        job, other = self.job, "float32" if self.job.dtype == "bfloat16" else "bfloat16"

        def fits() -> bool:
            model = Footprint(self.original.source.config, getattr(torch, other), job.options.load_in_4bit)
            longest = max(prompt.most_tokens for prompt in self.prompts)
            needed = model.weights + with_slack(model.stream(longest, chunk_tokens(job.device.type)))
            return other == "bfloat16" or needed <= (job.options.max_memory or machine.free_memory(job.device))

        if job.output.stage("prompts-precision-fits", fits):
            return self.records("precision", self.original._replace(name=f"in {other}"), other)
        say(f"The model does not fit in {other}, so the report cannot show what bfloat16 does to your prompts.")
        return None

    def _examples(self, variant: Variant, records: list[Record]) -> list[Record]:
        """The prompts that changed most, with each model's own greedy reply."""
        changed = (index for index, record in enumerate(records) if record["kl"] > NOISE * record["tokens"])
        worst = sorted(changed, key=lambda index: -records[index]["kl"] / records[index]["tokens"])[:EXAMPLES]

        def written(side: Variant) -> list[str]:
            reader = lazy_reader(self.job, side)

            def reply(index: int, prompt: Prompt) -> list[int]:
                if side is self.original and not prompt.reply:
                    return self.job.output.result(f"prompts-reply-{index}")
                return replies.greedy(reader(), prompt, replies.stop_tokens(reader().model, self.tokenizer))

            return [self.tokenizer.decode(reply(index, self.prompts[index])) for index in worst]

        return [
            {"index": index, "where": self.prompts[index].where, "prompt": self._excerpt(index), "replies": pair}
            for index, *pair in zip(worst, written(self.original), written(variant), strict=True)
        ]

    def _excerpt(self, index: int) -> str:
        ids, (first, last), decode = self.prompts[index].ids, EXCERPT, self.tokenizer.decode
        if (hidden := len(ids) - first - last) <= first:
            return decode(ids)
        return f"{decode(ids[:first])}\n[… {hidden:,} tokens …]\n{decode(ids[-last:])}"
