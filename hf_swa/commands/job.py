"""One run of a command. Making it checks every input; each stage then runs when first needed, and is kept."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from .. import machine
from ..adapt import calibration
from ..adapt.budget import Budget, Scores
from ..checkpoint.saving import staged
from ..data.corpus import Corpus, Document, prose, read_corpus
from ..data.files import Data
from ..data.questions import read_cases
from ..data.sampling import sample_corpus
from ..errors import InputError
from ..patching import patch
from ..pattern import Pattern
from .options import EVALUATING, TRAINING, Options
from .request import asks_for_pattern, read_variant, requested_pattern
from .source import Source
from .workspace import Workspace, as_json

MOST_DEFAULT_STEPS = 400


class Job:
    def __init__(self, command: str, out: str | os.PathLike[str], model: Any, given: dict[str, Any]) -> None:
        self.command = command
        self.options = options = Options.of(command, given)
        if options.seed >= 2**31:
            raise InputError(f"seed must be below 2**31, got {options.seed}")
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
        self.data = None
        if options.data is not None:
            tokens = (options.steps or MOST_DEFAULT_STEPS) * self.batch_size * self.train_length * (command in TRAINING)
            data = Data(options.data, options.column, options.data_config, options.data_split, self.workspace.out)
            hold_out, chat = command in EVALUATING, options.objective == "chat"
            self.data = read_corpus(data, self.source.tokenizer, self.unaffected, tokens, hold_out, chat)
        self.workspace.check(self._identity())

    def _identity(self) -> dict[str, Any]:
        """Everything that the results depend on, with files by their content. None counts as absent."""
        job = {field.name: getattr(self.options, field.name) for field in dataclasses.fields(self.options)}
        return job | {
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
            "questions": hashlib.sha256(as_json(self.cases)).hexdigest() if self.cases else None,
            "variants": [[source.fingerprint(), repr(pattern)] for _, source, pattern in self.variants] or None,
            "device": None,
            "fail_under": None,
        }

    def check_length(self, name: str, length: int, context: int | None = None) -> None:
        if not self.unaffected < length <= (context := context or self.source.context):
            raise InputError(
                f"{name} must be above window + sinks ({self.unaffected}) and within the model's context "
                f"({context}), got {length}"
            )

    @cached_property
    def machine(self) -> dict[str, Any]:
        """Kept with the stages, so that a resumed run makes the same choices."""

        def probe() -> dict[str, Any]:
            dtype = self.options.dtype or machine.choose_dtype(self.source.config.dtype, self.device)
            model = self.source.load(self.device, getattr(torch, dtype), self.options.load_in_4bit)
            return {"dtype": dtype, "seconds_per_token": machine.seconds_per_token(model)}

        return self.workspace.stage("machine", probe)

    def load(self, source: Source | None = None, exact: bool = False) -> Any:
        """A fresh, unpatched model. Each stage loads its own, so none sees another's changes."""
        quantize = self.options.load_in_4bit and not exact
        return (source or self.source).load(self.device, getattr(torch, self.machine["dtype"]), quantize)

    def corpus(self, author: Source | None = None) -> Corpus:
        def sample() -> list[list[list[int]]]:
            speed = self.machine["seconds_per_token"]
            corpus = sample_corpus(self.load(author), self.source.tokenizer, self.unaffected, speed, self.options.seed)
            return [[document.ids.tolist() for document in part] for part in corpus]

        if self.data:
            return self.data
        return Corpus(*([Document(np.array(ids)) for ids in part] for part in self.workspace.stage("samples", sample)))

    def _focus(self, budget: Budget) -> calibration.Focus:
        distills = self.command in TRAINING and self.options.objective == "distill" and self.options.steps != 0
        return calibration.choose_focus(budget, distills)

    @cached_property
    def calibration_steps(self) -> int:
        if self.given_scores or not (self.budget and (self.budget.needs_scores or self.command == "calibrate")):
            return 0
        speed = self.machine["seconds_per_token"]
        return self.options.calibration_steps or calibration.default_steps(self._focus(self.budget), speed)

    @cached_property
    def pattern(self) -> Pattern:
        """If that takes a calibration, its scores go to `scores.json`."""
        if (budget := self.budget) is None:
            return self.start
        if not self.calibration_steps:
            return budget.choose(self.given_scores)

        def score() -> dict[str, Any]:
            tokenizer, steps, seed = self.source.tokenizer, self.calibration_steps, self.options.seed
            text = prose(self.corpus().train, tokenizer)
            scores = calibration.score_heads(
                self.load(), tokenizer, budget, self._focus(budget), text, steps, seed
            ).to_dict()
            self.workspace.write_once("scores.json", as_json(scores))
            return scores

        return budget.choose(Scores.from_dict(self.workspace.stage("scores", score)))

    def save(self, change: Callable[[Any], Any] = lambda model: model) -> None:
        """Write the patched checkpoint, in the source's dtype."""

        def write() -> list[str]:
            model = patch(change(self.source.load(torch.device("cpu"), "auto")), self.pattern)
            self.workspace.claim()
            with staged(self.workspace.out) as staging:
                # Published generation configs often break rules that Transformers checks only when saving.
                generation, model.generation_config = model.generation_config, GenerationConfig()
                model.save_pretrained(staging)
                generation.to_json_file(staging / "generation_config.json")
                self.source.tokenizer.save_pretrained(staging)
                return sorted(path.name for path in staging.iterdir())

        if missing := [
            name for name in self.workspace.stage("saved", write) if not (self.workspace.out / name).exists()
        ]:
            raise InputError(
                f"{self.workspace.out} was finished, but has since lost {', '.join(missing)}; choose a new folder"
            )
