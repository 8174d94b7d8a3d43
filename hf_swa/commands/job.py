"""One run of a command. Making it checks every input; each stage then runs when first needed, and is kept."""

import contextlib
import dataclasses
import gc
import importlib.util
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from transformers import GenerationConfig

from ..adapt import calibration, machine
from ..adapt.budget import Budget, Scores, stored_dtype
from ..adapt.effort import EFFORTS, Effort
from ..adapt.footprint import Footprint
from ..data.corpus import Corpus, Document, prose, read_corpus
from ..data.files import Data
from ..data.questions import read_cases
from ..data.sampling import corpus_size, sample_corpus
from ..data.seen import Seen
from ..errors import InputError
from ..hf.patching import patch
from ..hf.saving import staged
from ..spec.pattern import Pattern
from ..spec.progress import say
from ..spec.text import size
from . import format_1
from .fitting import Fitter
from .forecast import forecast
from .options import EVALUATING, ONLY_EVALUATION, ONLY_MEANS, TRAINING, Options
from .request import asks_for_pattern, read_variant, requested_pattern
from .source import Source
from .workload import Workload
from .workspace import Record, Workspace, as_json

SEEN = "seen.json"


class Stage(Protocol):
    def workload(self) -> dict[str, Any]:
        """Its fields of `Workload`."""


class Job:
    def __init__(self, command: str, out: str | os.PathLike[str], model: Any, given: dict[str, Any]) -> None:
        self.command = command
        self.options = options = Options.of(command, given)
        if options.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
            raise InputError("load_in_4bit needs bitsandbytes; install it with `pip install bitsandbytes`")
        self.processes = machine.Processes(options.device)
        if self.processes.count > 1 and command not in TRAINING:
            raise InputError(f"{command} runs in one process; only convert and train can use several")
        self.device = self.processes.device
        self.workspace = Workspace(out)
        self.source = Source(model)
        self.variants = [read_variant(variant, self.source) for variant in options.variants or []]
        self.patches = command != "eval" or asks_for_pattern(options, self.source.config)
        if self.patches:
            self.start, self.budget = requested_pattern(
                options, self.source.config, command in ("convert", "calibrate")
            )
            calibration.check_has_effect(self.source.config, self.start)
            self.unaffected = self.start.window + self.start.sinks
        else:  # here `start` only sets the scale of the lengths
            first = next((variant.pattern for variant in self.variants if variant.pattern), None)
            self.start, self.budget = first or Pattern(max(min(self.source.context, 8192) // 16, 1)), None
            self.unaffected = first.window + first.sinks if first else 0
        self.cases = read_cases(options.questions) if options.questions else []
        self.given_scores = Scores.read(options.scores, self.source.config, options.unit) if options.scores else None
        usual = max(min(8 * self.start.window, 8192), 4 * self.start.window, 2 * self.unaffected, 256)
        self.train_length = options.train_length or min(usual, self.source.context)
        self.batch_size = options.batch_size or self.processes.count
        wanted = self.budget and not self.given_scores and (self.budget.needs_scores or command == "calibrate")
        self.focus = self._focus(self.budget) if self.budget and wanted else None
        self.chosen = self._chosen()
        self.dtype, self.effort = self.chosen["dtype"], Effort(*(self.chosen[name] for name in Effort._fields))
        self.calibration_steps = (options.calibration_steps or self.effort.calibration_steps) * bool(wanted)
        self.steps = (self.effort.steps if options.steps is None else options.steps) * (command in TRAINING)
        self.data = None if options.data is None else self._read(options.data)
        self.identity = self._identity()
        self._weights: list[weakref.ref[torch.Tensor]] = []

    def _focus(self, budget: Budget) -> calibration.Focus:
        distills = self.command in TRAINING and self.options.objective == "distill" and self.options.steps != 0
        return calibration.choose_focus(budget, distills)

    def _chosen(self) -> dict[str, Any]:
        """A folder keeps those that it began with, on any machine and in any release."""
        dtype = self.options.dtype or machine.choose_dtype(self.source.config.dtype, self.device)
        defaults = {"dtype": dtype, **EFFORTS[self.options.effort]._asdict()}
        if (previous := self.workspace.previous) is None:
            return defaults
        step = self.train_length * self.batch_size / self.processes.count
        return previous.chosen or defaults | format_1.chosen(self.workspace, self.focus and self.focus.length, step)

    def _read(self, name: str) -> Corpus:
        options, evaluates = self.options, self.command in EVALUATING
        data = Data(name, options.column, options.data_config, options.data_split, self.workspace.out)
        step, chat = self.batch_size * self.train_length, options.objective == "chat"
        if format_1.MARK in self.chosen:
            tokens = (options.steps or format_1.MOST_STEPS) * step * (self.command in TRAINING)
            return format_1.corpus(data, self.source.tokenizer, tokens, evaluates, chat)
        return read_corpus(data, self.source.tokenizer, self.unaffected, self.steps * step, evaluates, chat)

    def _identity(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self.options) if field.name not in ONLY_MEANS)
        return {name: getattr(self.options, name) for name in names} | {
            "command": self.command,
            "model": self.source.path,
            "model_version": self.source.fingerprint(),
            "window": self.start.window,
            "sinks": self.start.sinks,
            "full": self.budget and self.budget.count,
            "pattern": self.start.to_dict()["full_heads"],
            "scores": self.given_scores and self.given_scores.values,
            "data": self.data and self.data.digest(),
            "batch_size": self.batch_size,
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
        workspace, is_main = self.workspace, self.processes.is_main
        with workspace.held() if is_main else contextlib.nullcontext(), machine.current(self.device):
            if workspace.previous and not workspace.previous.chosen:
                workspace.previous = format_1.migrated(workspace.previous)
            free = ONLY_EVALUATION | (set() if self.patches else {"window", "sinks", "pattern"})
            self.changed = workspace.check(Record(self.identity, self.chosen), free)
            work, room = self._workload(stages), self.options.max_memory or machine.free_memory(self.device)
            fitter = Fitter(work, self.device, room)
            self.fit = fitter.fit()
            if is_main:
                self._check_disk(work)
                if text := forecast(work, self.fit, fitter.footprint(work.config, work), self.device, room):
                    say(text)
            try:
                yield
            finally:
                self._free()

    def _workload(self, stages: tuple[Stage, ...]) -> Workload:
        is_done, is_main = self.workspace.is_done, self.processes.is_main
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
            if needed > (free := shutil.disk_usage(self.workspace.out).free):
                raise InputError(f"{self.workspace.out} needs about {size(needed)}, and its disk has {size(free)} free")

    def _free(self) -> None:
        """Patched models and 4-bit layers refer to themselves, so they live until the garbage collector runs."""
        if any(weight() is not None for weight in self._weights):
            gc.collect()

    def _fresh(self, source: Source, device: torch.device, dtype: torch.dtype | str, in_4bit: bool = False) -> Any:
        self._free()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the last stage's blocks have the wrong sizes for this one
        model = source.load(device, dtype, in_4bit)
        self._weights = [weakref.ref(weight) for weight in model.parameters()]
        return model

    def load(self, source: Source | None = None) -> Any:
        """A fresh, unpatched model, once the last is freed. So no stage sees another's changes."""
        return self._fresh(source or self.source, self.device, getattr(torch, self.dtype), self.options.load_in_4bit)

    @cached_property
    def sample_size(self) -> tuple[int, int]:
        return corpus_size(self.source.config, self.unaffected, self.effort.documents)

    def own_samples(self, author: Source | None = None) -> Corpus:
        def sample() -> list[list[list[int]]]:
            sizes = *self.sample_size, self.options.seed, self.fit.sampling_batch
            corpus = sample_corpus(self.load(author), self.source.tokenizer, *sizes)
            return [[document.ids.tolist() for document in part] for part in corpus]

        return Corpus(*([Document(np.array(ids)) for ids in part] for part in self.workspace.stage("samples", sample)))

    @property
    def training_text(self) -> np.ndarray:
        return prose((self.data or self.own_samples()).train, self.source.tokenizer)

    def seen(self, *others: Source) -> Seen:
        """The users' text that this job learns from, and that its model or the `others` have learnt from."""
        seen = self.data.seen() if self.data and (self.steps or self.calibration_steps) else Seen()
        for source in (self.source, *others):
            if (path := source.folder() / SEEN).exists():
                seen |= Seen.read(path)
        return seen

    @cached_property
    def pattern(self) -> Pattern:
        """If that takes a calibration, its scores go to `scores.json`."""
        if (budget := self.budget) is None:
            return self.start
        if (focus := self.focus) is None:
            return budget.choose(self.given_scores)

        def score() -> dict[str, Any]:
            work = self.training_text, self.calibration_steps, self.options.seed, self.fit.calibration
            return calibration.score_heads(self.load(), self.source.tokenizer, budget, focus, *work).to_dict()

        scores = self.workspace.stage("scores", score)
        self.workspace.write_once("scores.json", as_json(scores))
        return budget.choose(Scores.from_dict(scores))

    def write_pattern(self) -> None:
        self.workspace.write_once("pattern.json", as_json(self.pattern.to_dict()))

    def save(self, change: Callable[[Any], Any] = lambda model: model) -> None:
        """Write the patched checkpoint, in the source's dtype."""

        def write() -> list[str]:
            pattern = self.pattern  # which may load a model of its own
            model = patch(change(self._fresh(self.source, machine.HOST, "auto")), pattern)
            self.workspace.claim()
            with staged(self.workspace.out) as staging:
                # Published generation configs often break rules that Transformers checks only when saving.
                generation, model.generation_config = model.generation_config, GenerationConfig()
                model.save_pretrained(staging)
                generation.to_json_file(staging / "generation_config.json")
                self.source.tokenizer.save_pretrained(staging)
                self.source.save_licence(staging)
                if len((seen := self.seen()).hashes):
                    (staging / SEEN).write_bytes(as_json(seen.to_dict()))
                return sorted(path.name for path in staging.iterdir())

        if missing := [
            name for name in self.workspace.stage("saved", write) if not (self.workspace.out / name).exists()
        ]:
            raise InputError(
                f"{self.workspace.out} was finished, but has since lost {', '.join(missing)}; choose a new folder"
            )
        self.write_pattern()
