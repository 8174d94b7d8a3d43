"""One run of a command.

Making it checks every input. It then lends the stages their model, text and output folder.
"""

import contextlib
import copy
import dataclasses
import gc
import importlib.util
import shutil
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ..adapt import calibration
from ..console import say
from ..data.corpus import Corpus, Document, prose, read_corpus
from ..data.files import Data
from ..data.questions import read_cases
from ..data.sampling import corpus_size, sample_corpus
from ..data.seen import Seen
from ..errors import InputError, UnsupportedError
from ..hf.files import SEEN
from ..hub.source import ModelSource
from ..planning import machine
from ..planning.effort import EFFORTS, Effort
from ..planning.fitting import MemoryPlanner
from ..planning.footprint import Footprint, stored_dtype
from ..planning.forecast import forecast
from ..planning.workload import Workload
from ..spec.budget import Scores
from ..spec.candidates import middle
from ..spec.pattern import Pattern
from ..spec.sizes import size
from . import format_1
from .options import EVALUATING, ONLY_EVALUATION, ONLY_MEANS, ONLY_REPORT, TRAINING, Options
from .output import Location, OutputFolder, Record
from .patterns import asks_for_pattern, check_saves, read_variant, requested_pattern, search_space


class Stage(Protocol):
    def workload(self) -> dict[str, Any]:
        """Its fields of `Workload`."""


class Job:
    def __init__(self, command: str, out: Location, model: Any, given: dict[str, Any]) -> None:
        self.command = command
        self.options = options = Options.of(command, given)
        if options.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
            raise InputError("load_in_4bit needs bitsandbytes; install it with `pip install bitsandbytes`")
        self.processes = machine.Processes(options.device)
        if self.processes.count > 1 and command not in TRAINING:
            raise InputError(f"{command} runs in one process; only convert and train can use several")
        self.device = self.processes.device
        self.output = self._samples_in = OutputFolder(out)  # a finalist has another output, and the same samples
        self.source = ModelSource(model)
        self.variants = [read_variant(variant, self.source) for variant in options.variants or []]
        self.patches = command != "eval" or asks_for_pattern(options, self.source.config)
        self.space = search_space(options, self.source) if command == "convert" else None
        if self.space and self.processes.count > 1:
            raise InputError("a search runs in one process; give the pattern.json that it finds to train on several")
        if self.patches:
            calibrates, asked = command in ("convert", "calibrate"), self._for_start(options)
            self.start, self.budget = requested_pattern(asked, self.source.config, self.source.spec, calibrates)
            calibration.check_has_effect(self.source.spec, self.start)
            if (command in TRAINING or calibrates) and not self.space:
                check_saves(self.budget.choose(None) if self.budget else self.start, self.source)
            self.unaffected = self.start.window + self.start.sinks
        else:  # here `start` only sets the scale of the lengths
            first = next((variant.pattern for variant in self.variants if variant.pattern), None)
            self.start, self.budget = first or Pattern(max(min(self.source.context, 8192) // 16, 1)), None
            self.unaffected = first.window + first.sinks if first else 0
        self.cases = read_cases(options.questions) if options.questions else []
        self.given_scores = (
            Scores.read(options.scores, self.budget.kv, options.unit) if self.budget and options.scores else None
        )
        self.train_length = self._train_length()
        self.batch_size = options.batch_size or self.processes.count
        ranks = command == "calibrate" or self.space
        wanted = self.budget and not self.given_scores and (self.budget.needs_scores or ranks)
        self.focus = calibration.choose_focus(self.source.spec, self.start) if self.budget and wanted else None
        self.chosen = self._chosen()
        self.dtype, self.effort = self.chosen["dtype"], Effort(*(self.chosen[name] for name in Effort._fields))
        self.calibration_steps = (options.calibration_steps or self.effort.calibration_steps) * bool(wanted)
        self.steps = (self.effort.steps if options.steps is None else options.steps) * (command in TRAINING)
        if (self.steps or self.calibration_steps) and self.source.spec.head is None:
            raise UnsupportedError(f"hf_swa cannot calibrate or train {self.source.name}: its head has an unknown form")
        self.data = None if options.data is None else self._read(options.data)
        self.identity = self._identity()
        self._weights: list[weakref.ref[torch.Tensor]] = []

    def _train_length(self) -> int:
        usual = max(min(8 * self.start.window, 8192), 4 * self.start.window, 2 * self.unaffected, 256)
        return self.options.train_length or min(usual, self.source.context)

    def for_pattern(self, pattern: Pattern, folder: Path) -> "Job":
        """To train one of a search's finalists, in a folder of its own and within this job's plan."""
        job = copy.copy(self)
        job.start, job.unaffected, job.output = pattern, pattern.window + pattern.sinks, self.output.part(folder)
        job.train_length = min(job._train_length(), self.train_length)
        return job

    def _for_start(self, options: Options) -> Options:
        """A search calibrates for a middle pattern. A folder keeps the bits that its budget first chose."""
        if self.space:
            start = {"window": middle(self.space.windows), "sinks": self.space.sinks}
            return options.model_copy(update=start | {"kv_budget": None, "kv_length": None})
        if (previous := self.output.previous) is None or options.kv_budget is None or options.kv_dtype:
            return options
        return options.model_copy(update={"kv_dtype": previous.job.get("kv_dtype") or "none"})

    def _chosen(self) -> dict[str, Any]:
        """A folder keeps those that it began with, on any machine and in any release."""
        dtype = self.options.dtype or machine.choose_dtype(stored_dtype(self.source.config), self.device)
        defaults = {"dtype": dtype, **EFFORTS[self.options.effort]._asdict()}
        if (previous := self.output.previous) is None:
            return defaults
        step = self.train_length * self.batch_size / self.processes.count
        return previous.chosen or defaults | format_1.chosen(self.output, self.focus and self.focus.length, step)

    def _read(self, name: str) -> Corpus:
        options, evaluates = self.options, self.command in EVALUATING
        data = Data(name, options.column, options.data_config, options.data_split, self.output.path)
        step, chat = self.batch_size * self.train_length, options.objective == "chat"
        if format_1.MARK in self.chosen:
            tokens = (options.steps or format_1.MOST_STEPS) * step * (self.command in TRAINING)
            return format_1.corpus(data, self.source.tokenizer, tokens, evaluates, chat)
        unaffected = min(self.space.windows) + self.space.sinks if self.space else self.unaffected
        return read_corpus(data, self.source.tokenizer, unaffected, self.steps * step, evaluates, chat)

    def _identity(self) -> dict[str, Any]:
        return {name: value for name, value in self.options if name not in ONLY_MEANS} | {
            "command": self.command,
            "model": self.source.path,
            "model_version": self.source.fingerprint(),
            "window": self.start.window,
            "sinks": self.start.sinks,
            "full": self.budget and self.budget.count,
            "pattern": self.start.to_dict()["full_heads"],
            "kv_dtype": self.start.kv_dtype,
            "scores": self.given_scores and self.given_scores.values,
            "data": self.data and self.data.digest(),
            "batch_size": self.batch_size,
            "search": self.space and {"window": self.options.window, "kv_dtype": self.options.kv_dtype},
        }

    def check_length(self, name: str, length: int, context: int | None = None) -> None:
        if not self.unaffected < length <= (context := context or self.source.context):
            raise InputError(
                f"{name} must be above window + sinks ({self.unaffected}) and within the model's context "
                f"({context}), got {length}"
            )

    @contextlib.contextmanager
    def running(self, *stages: Stage) -> Iterator[None]:
        """Takes the folder, refuses work that cannot be finished here, and announces the rest."""
        output, is_main = self.output, self.processes.is_main
        with output.held() if is_main else contextlib.nullcontext(), machine.current(self.device):
            if output.previous and not output.previous.chosen:
                output.previous = format_1.migrated(output.previous)
            free = ONLY_EVALUATION | (set() if self.patches else {"window", "sinks", "pattern", "kv_dtype"})
            self.changed = output.check(Record(self.identity, self.chosen), ONLY_REPORT if self.space else free)
            work, room = self._workload(stages), self.options.max_memory or machine.free_memory(self.device)
            planner = MemoryPlanner(work, self.device, room)
            self.memory = planner.fit()
            if is_main:
                self._check_disk(work)
                if text := forecast(work, self.memory, planner.footprint(work.config, work), self.device, room):
                    say(text)
            self.processes.wait()  # all have looked at the folder before any writes to it
            try:
                yield
            finally:
                self._free()

    def _workload(self, stages: tuple[Stage, ...]) -> Workload:
        is_done, is_main = self.output.is_done, self.processes.is_main
        work = Workload(
            config=self.source.config,
            dtype=self.dtype,
            load_in_4bit=self.options.load_in_4bit,
            unaffected=self.unaffected,
            calibration_steps=self.calibration_steps * (is_main and not is_done("scores")),
            calibration_length=self.focus.length if self.focus else 0,
            saves=is_main and self.command in (*TRAINING, "patch") and not is_done("saved"),
        )
        for stage in stages:
            work = dataclasses.replace(work, **stage.workload())
        learns = not self.data and (work.calibration_steps or work.steps)
        if is_main and (work.documents or (learns and not is_done("samples"))):
            return dataclasses.replace(work, documents=self.sample_size[0], document_length=self.sample_size[1])
        return work

    def _check_disk(self, work: Workload) -> None:
        if work.saves:
            stored = Footprint(work.config, stored_dtype(work.config))
            # Up to three checkpoints with the optimizer's two moments, and the adapter itself.
            needed = stored.weights + (10 * stored.adapter(work.lora_rank, work.lora_targets) if work.steps else 0)
            if needed > (free := shutil.disk_usage(self.output.path).free):
                raise InputError(f"{self.output.path} needs about {size(needed)}, and its disk has {size(free)} free")

    def _free(self) -> None:
        """Patched models and 4-bit layers refer to themselves, so they live until the garbage collector runs."""
        if any(weight() is not None for weight in self._weights):
            gc.collect()

    def _fresh(self, source: ModelSource, device: torch.device, dtype: torch.dtype | str, in_4bit: bool = False) -> Any:
        self._free()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the last stage's blocks have the wrong sizes for this one
        model = source.load(device, dtype, in_4bit)
        self._weights[:] = [weakref.ref(weight) for weight in model.parameters()]
        return model

    def load(self, source: ModelSource | None = None, dtype: str | None = None) -> Any:
        """A fresh, unpatched model, once the last is freed. So no stage sees another's changes."""
        computed_in = getattr(torch, dtype or self.dtype)
        return self._fresh(source or self.source, self.device, computed_in, self.options.load_in_4bit)

    def load_as_stored(self) -> Any:
        return self._fresh(self.source, machine.HOST, "auto")

    @cached_property
    def sample_size(self) -> tuple[int, int]:
        return corpus_size(self.source.config, self.unaffected, self.effort.documents)

    def own_samples(self) -> Corpus:
        def sample() -> list[list[list[int]]]:
            sizes = *self.sample_size, self.options.seed, self.memory.sampling_batch
            corpus = sample_corpus(self.load(), self.source.tokenizer, *sizes)
            return [[document.ids.tolist() for document in part] for part in (corpus.train, corpus.held_out)]

        parts = self._samples_in.stage("samples", sample)
        train, held_out = ([Document(np.array(ids)) for ids in part] for part in parts)
        return Corpus(train, held_out)

    def training_text(self) -> np.ndarray:
        return prose((self.data or self.own_samples()).train, self.source.tokenizer)

    def seen(self, *others: ModelSource) -> Seen:
        """The users' text that this job learns from, and that its model or the `others` have learnt from."""
        seen = self.data.seen() if self.data and (self.steps or self.calibration_steps) else Seen()
        for source in (self.source, *others):
            if (path := source.folder() / SEEN).exists():
                seen |= Seen.read(path)
        return seen
