"""A search's cheap measurements, on text, questions and prompts that its confirmation never sees."""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from ..adapt.lora import add_adapter
from ..data.seen import Seen
from ..data.shipped import ShippedText
from ..data.tasks import TASKS, USER_TASKS
from ..data.traffic import Prompt
from ..errors import InputError
from ..evaluation import replies
from ..evaluation.agreement import leaves_window, per_token
from ..evaluation.grid import Grid
from ..evaluation.intervals import Record
from ..evaluation.keeping import PERPLEXITY, PROMPTS
from ..evaluation.perplexity import perplexity, piece_size
from ..evaluation.reading import Reader
from ..evaluation.results import USABLE, average
from ..hf.adapters import WEIGHTS_FILE
from ..hf.patching import patch
from ..spec.candidates import Candidate
from ..spec.pattern import Pattern
from .eval_spec import EvalSpec
from .job import Job

SEGMENTS = 2  # of the longest length, for the perplexity
PROBES = 40, 6  # about how many candidates get the costliest measure, and how many get all


def key_of(pattern: Pattern) -> str:
    return hashlib.sha256(pattern.to_json().encode()).hexdigest()[:12]


def divide_prompts(prompts: list[Prompt], most: int) -> tuple[list[Prompt], list[Prompt]]:
    """Up to half, spread over the lengths, and then the others. No copy of the first is among those."""
    distinct = sorted({tuple(prompt.ids): prompt for prompt in prompts}.items(), key=lambda item: len(item[0]))
    count = min(len(distinct) // 2, most)
    taken = dict(distinct[(2 * index + 1) * len(distinct) // (2 * count) - 1] for index in range(count))
    return list(taken.values()), [prompt for prompt in prompts if tuple(prompt.ids) not in taken]


def _without(text: list[int], prompts: list[Prompt]) -> list[int]:
    """The file of prompts may be the data too."""
    ids, seen = np.array(text), Seen.of(np.array(prompt.ids + prompt.reply) for prompt in prompts)
    return ids[~seen.covers(ids)].tolist()


class Screen:
    """Making it takes its share of the evaluation's text and prompts. Each measurement is a stage of its own."""

    def __init__(self, job: Job, spec: EvalSpec, train: Callable[[Pattern], Path]) -> None:
        self.job, self.spec, self.train, self.tokenizer = job, spec, train, spec.base.tokenizer
        has_prompts = bool(spec.prompts)
        self.prompts, spec.prompts = divide_prompts(spec.prompts, 2 * job.effort.samples)
        if has_prompts and len(self.prompts) < 2:
            raise InputError("a search needs at least 4 different prompts, since it keeps some apart to confirm on")
        self.text, self.pieces = self._take_text()
        self.grid = Grid(self.tokenizer, spec.design, spec.chat, -1 - job.options.seed, spec.lengths[0])
        self.loaded: tuple[str, Any] | None = None

    def _take_text(self) -> tuple[list[int], list[int]]:
        """A third of the held-out text if it can be spared, and otherwise more of Python's."""
        spec, size = self.spec, piece_size(self.tokenizer, self.spec.longest)
        if spec.on_data:
            cut = len(spec.text) // 3
            own, rest = _without(spec.text[:cut], spec.prompts), _without(spec.text[cut:], self.prompts)
            if min(len(own), len(rest)) >= size:
                spec.text = rest
                return own, own
            if len(rest := _without(spec.text, self.prompts)) > spec.skipped + 1:
                spec.text = rest
        spare = ShippedText(self.tokenizer, spare=True)
        return spare.prose(), spare.pieces(size, SEGMENTS)

    def can_measure(self, window: int, sinks: int) -> bool:
        """Whether enough prompts leave the window, for the search and for the confirmation's interval."""
        sizes = ([len(x.ids) + max(len(x.reply) - 1, 0) for x in part] for part in (self.prompts, self.spec.prompts))
        own, others = (sum(size > window + sinks for size in part) for part in sizes)
        return not self.prompts or (own >= 1 and others >= 2)

    def readings(self) -> tuple[tuple[int, float], ...]:
        """For the forecast, as (length, how many)."""
        spec, (some, every) = self.spec, PROBES
        tasks = [spec.spot_samples * (TASKS | USER_TASKS)[task].passes for task in spec.tasks + spec.spot_checks]
        prompts = sum(prompt.most_tokens for prompt in self.prompts) / spec.longest
        costs = [SEGMENTS, prompts, *tasks]
        return ((spec.longest, some * max(costs) + every * sum(costs)),)

    @functools.cached_property
    def original(self) -> dict[str, Any]:
        """Its outputs for each measure, cheapest first. It leaves out the tasks that it cannot do."""
        found = {PERPLEXITY: self._stage(None, PERPLEXITY, self._perplexity)}
        if self.prompts:
            found[PROMPTS] = self._stage(None, PROMPTS, self._replies)
        for task in self.spec.tasks + self.spec.spot_checks:
            if records := self._stage(None, task, functools.partial(self._longest_able, task)):
                found[task] = records
        return found

    def kept(self, candidate: Candidate, measure: str) -> float:
        was = self.original[measure]
        if measure == PERPLEXITY:
            return was / self._stage(candidate, measure, self._perplexity)
        if measure == PROMPTS:
            return self._agreement(self._stage(candidate, measure, self._compare), candidate.pattern)
        now = self._stage(candidate, measure, lambda reader: self._ask(reader, measure, was[0]["length"])["needle"])
        far = ([r for r in each if r["distance"] >= candidate.pattern.window] for each in (was, now))
        before, after = (sum(math.exp(record["log_prob"]) for record in records) for records in far)
        return after / before if before else 1.0

    def release(self) -> None:
        self.loaded = None

    def _stage(self, candidate: Candidate | None, measure: str, compute: Callable[[Reader], Any]) -> Any:
        def run() -> Any:
            reader = self._reader(candidate)
            with torch.no_grad():
                return compute(reader)

        key = key_of(candidate.pattern) + "-trained" * candidate.trained if candidate else "original"
        return self.job.output.stage(f"search-{key}-{measure.replace(' ', '-')}", run)

    def _reader(self, candidate: Candidate | None) -> Reader:
        """The untrained candidates share one model."""
        weights = "original" if candidate is None else key_of(candidate.pattern) if candidate.trained else "untrained"
        if not self.loaded or self.loaded[0] != weights:
            self.release()
            self.loaded = weights, self._trained(candidate) if candidate and candidate.trained else self.job.load()
        return Reader(patch(self.loaded[1], candidate.pattern) if candidate else self.loaded[1])

    def _trained(self, candidate: Candidate) -> Any:
        options, adapter = self.job.options, self.train(candidate.pattern)
        adapted = add_adapter(self.job.load(), options.lora_rank, options.lora_targets)
        set_peft_model_state_dict(adapted, load_file(adapter / WEIGHTS_FILE))  # not merged: the weights may be 4-bit
        return adapted.get_base_model().eval()

    def _perplexity(self, reader: Reader) -> float:
        return perplexity(reader, self.tokenizer, self.pieces, self.spec.longest, self.spec.skipped, SEGMENTS)["value"]

    def _ask(self, reader: Reader, task: str, length: int, *kinds: str) -> dict[str, list[Record]]:
        sizes = length, self.spec.spot_samples, self.text, self.spec.base.context
        return self.grid.measure(reader, task, *sizes, ("needle", *kinds))

    def _longest_able(self, task: str, reader: Reader) -> list[Record]:
        """Half the usual lead over the control is enough, since the confirmation may find the whole of it."""
        spec = self.spec
        lengths = [spec.longest] if task in spec.spot_checks else [n for n in spec.lengths if n <= spec.longest]
        for length in reversed(lengths):
            found = self._ask(reader, task, length, "control")
            if (average(found["needle"], "correct") or 0) - (average(found["control"], "correct") or 0) >= USABLE / 2:
                return found["needle"]
        return []

    def _replies(self, reader: Reader) -> list[tuple[list[int], list[int]]]:
        """Each with the original's likeliest tokens along it."""
        stops = replies.stop_tokens(reader.model, self.tokenizer)
        found = [prompt.reply or replies.greedy(reader, prompt, stops) for prompt in self.prompts]
        return [(reply, replies.likeliest(reader, x.ids, reply)) for x, reply in zip(self.prompts, found, strict=True)]

    def _compare(self, reader: Reader) -> list[Record]:
        return [
            {"length": len(x.ids), "tokens": len(was), "same": int(np.equal(now, was).sum())}
            for x, (reply, was) in zip(self.prompts, self.original[PROMPTS], strict=True)
            for now in [replies.likeliest(reader, x.ids, reply)]
        ]

    def _agreement(self, records: list[Record], pattern: Pattern) -> float:
        """Less the margin that the confirmation's prompts will leave, since they must rule out a lower share."""
        far = [record for record in records if leaves_window(record, pattern.to_dict())]
        times = max(round(len(self.spec.prompts) / len(records)), 1)
        found = [per_token(part * times, "same", is_share=True) for part in (far, records)]
        return max(min(each["mean"] - (each["margin"] or 0) for each in found), 0)
