"""One run of a command. Making it checks every input; each stage then runs when first needed, and is kept."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from .. import machine
from ..adapt import calibration
from ..adapt.budget import Budget, Scores
from ..data.corpus import Corpus, Document, prose, read_corpus
from ..data.files import Data
from ..data.sampling import sample_corpus
from ..errors import InputError
from ..families import kv_heads, native_windows
from ..patching import make_pattern, patch
from ..pattern import Pattern
from .options import EVALUATING, TRAINING, Options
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
        self.start, self.budget = self._requested_pattern(calibrates=command in ("convert", "calibrate"))
        self.unaffected = self.start.window + self.start.sinks
        calibration.check_has_effect(self.source.config, self.start)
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
        """Everything that the results depend on, with files by their content."""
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
            "device": None,
        }

    def _requested_pattern(self, calibrates: bool) -> tuple[Pattern, Budget | None]:
        """The pattern before any calibration, and the budget that calibration is to fill."""
        options, config = self.options, self.source.config
        budget = [name for name in ("full", "kv_budget", "kv_length", "scores") if getattr(options, name) is not None]
        flags = budget + [name for name in ("window", "sinks", "full_layers") if getattr(options, name) is not None]
        if options.pattern is not None:
            if flags:
                raise InputError(f"a pattern already says what {' and '.join(flags)} would; give one or the other")
            pattern = options.pattern if isinstance(options.pattern, Pattern) else Pattern.read(options.pattern)
            pattern.resolve(native_windows(config), kv_heads(config))
            return pattern, None
        if self.source.pattern and not flags:
            return self.source.pattern, None
        own = self.source.pattern
        window, sinks = (
            options.window or (own and own.window),
            own.sinks if own and options.sinks is None else options.sinks,
        )
        if window is None:
            raise InputError("give a window, as in --window 4096, or a --pattern")
        if budget and options.full_layers is not None:
            raise InputError(f"give either {budget[0]}, for calibration to choose, or full_layers")
        start = make_pattern(config, window, sinks, options.full_layers)
        if options.full_layers is not None or not (calibrates or budget):
            return start, None
        return start, Budget(config, start, options.unit, options.full, options.kv_budget, options.kv_length)

    def check_length(self, name: str, length: int) -> None:
        if not self.unaffected < length <= self.source.context:
            raise InputError(
                f"{name} must be above window + sinks ({self.unaffected}) and within the model's context "
                f"({self.source.context}), got {length}"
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
            staging = self.workspace.claim() / "checkpoint"
            shutil.rmtree(staging, ignore_errors=True)
            # Published generation configs often break rules that Transformers checks only when saving.
            generation, model.generation_config = model.generation_config, GenerationConfig()
            model.save_pretrained(staging)
            generation.to_json_file(staging / "generation_config.json")
            self.source.tokenizer.save_pretrained(staging)
            # The config goes last: until it is there, the folder does not pass for a checkpoint.
            names = sorted((path.name for path in staging.iterdir()), key=lambda name: name == "config.json")
            for name in names:
                (staging / name).replace(self.workspace.out / name)
            staging.rmdir()
            return names

        if missing := [
            name for name in self.workspace.stage("saved", write) if not (self.workspace.out / name).exists()
        ]:
            raise InputError(
                f"{self.workspace.out} was finished, but has since lost {', '.join(missing)}; choose a new folder"
            )
