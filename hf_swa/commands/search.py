"""`convert --keep`, and `--kv-budget` without a window: screen the candidates, train the finalists, and confirm."""

import functools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..console import say
from ..errors import InputError
from ..evaluation import keeping
from ..evaluation.intervals import Record, least_margin
from ..evaluation.keeping import PERPLEXITY, PROMPTS
from ..evaluation.results import Results
from ..evaluation.summary import shortfalls
from ..spec.budget import Scores
from ..spec.candidates import WINDOWS, Candidate, Space
from ..spec.pattern import Pattern
from ..spec.search import FINALISTS, Recovery, Search
from .calibrate import choose_pattern
from .eval_spec import EvalSpec
from .job import Job
from .patch import save_checkpoint
from .screen import Screen, key_of
from .train import TrainSpec, train_lora

# Until a finalist has shown better: distillation restores most of the retrieval, and little of the rest.
LEFT_BY_TRAINING, LEFT_OF_TASKS = {PERPLEXITY: 0.8, PROMPTS: 0.85}, 0.25
CONVERTED_STAGES = ("side-1-*", "prompts-1-*", "prompts-examples", "curve-[1-9]*", "saved")


class SearchSpec:
    """Making it checks the options, and does no long work."""

    def __init__(self, job: Job, space: Space, evaluation: EvalSpec) -> None:
        self.job, self.evaluation, self.keep = job, evaluation, job.options.keep
        self.screen = screen = Screen(job, evaluation, self.train)
        windows = [window for window in space.windows if screen.can_measure(window, space.sinks)]
        if not windows:
            raise InputError(
                f"too few of your prompts are longer than a window of {min(space.windows)} and its sinks, so they "
                "could not show what it loses; give longer prompts or a smaller --window"
            )
        trainable = [window for window in windows if not job.steps or window + space.sinks < job.train_length]
        self.space = space._replace(windows=trainable[:WINDOWS])
        self.folder = job.output.work / "finalists"
        job.identity["text"] = evaluation.text_digest
        tokens = sum(len(prompt.reply) or prompt.room for prompt in evaluation.prompts)
        if self.keep and tokens and (most := 1 - least_margin(tokens)) < self.keep:
            say(f"The replies to confirm on have {tokens:,} tokens, which can show a share of at most {most:.1%}.")

    def workload(self) -> dict[str, Any]:
        job, prompts = self.job, self.screen.prompts + self.evaluation.prompts
        if job.output.is_done("search"):
            return {}
        finalists = FINALISTS - len(list(job.output.work.glob("search-finalist-*.json")))
        return {
            "steps": job.steps * bool(finalists),
            "finalists": finalists,
            "screening": self.screen.readings(),
            "prompt_length": max((prompt.most_tokens for prompt in prompts), default=0),
            "saves": True,
        }

    def run(self, evaluate: Callable[[], Results]) -> Record:
        """Leaves the last candidate that it confirmed as the folder's checkpoint, which `evaluate` measures."""
        record = self.job.output.stage("search", lambda: self._search(evaluate))
        shutil.rmtree(self.folder, ignore_errors=True)
        return record

    def start(self) -> Search:
        job = self.job
        choose_pattern(job)
        ladders = self.space.ladders(job.given_scores or Scores.from_dict(job.output.result("scores")))
        guesses = {name: Recovery(LEFT_BY_TRAINING.get(name, LEFT_OF_TASKS)) for name in self.screen.original}
        return Search(ladders, guesses, self._kept, FINALISTS * bool(job.steps))

    def _search(self, evaluate: Callable[[], Results]) -> Record:
        search, stage, space = self.start(), self.job.output.stage, self.space
        proposals: Iterable[Candidate] = search.smallest(self.keep) if self.keep else [search.best()]
        confirmations: list[Record] = []
        for index, candidate in enumerate(proposals):
            if index:
                stage(f"search-withdrawn-{index}", self._withdraw)
            confirmations.append(
                stage(f"search-confirmed-{index}", functools.partial(self._confirm, candidate, evaluate))
            )
            if not confirmations[-1]["result"]["shortfalls"]:
                break
        self.screen.release()
        record = {
            "keep": self.keep,
            "budget_bytes": space.limit,
            "length": space.length,
            "whole_bytes": space.whole,
            "prompts": len(self.screen.prompts),
            "candidates": [self.about(each) | {"kept": kept} for each, kept in search.known.items()],
            "confirmations": [each["result"] for each in confirmations],
        }
        return {"search": record, **{key: confirmations[-1][key] for key in ("pattern", "settings")}}

    def about(self, candidate: Candidate) -> Record:
        pattern = candidate.pattern
        shape = {"window": pattern.window, "full_heads": pattern.num_full_heads, "kv_dtype": pattern.kv_dtype}
        return shape | {"plain": candidate.is_plain, "trained": candidate.trained, "bytes": candidate.bytes}

    def _name(self, candidate: Candidate) -> str:
        return f"{keeping.name_of(self.about(candidate))} ({candidate.bytes / self.space.whole:.1%} of the cache)"

    def _kept(self, candidate: Candidate, measure: str) -> float:
        kept = self.screen.kept(candidate, measure)
        say(f"Screen: {self._name(candidate)} keeps {kept:.1%} on {measure}")
        return kept

    def train(self, pattern: Pattern) -> Path:
        """Returns the adapter's folder."""
        job = self.job.for_pattern(pattern, self.folder / key_of(pattern))

        def train() -> Record:
            say(f"Training {self._name(self.space.candidate(pattern))}")
            train_lora(job, spec := TrainSpec(job), pattern)
            return spec.settings

        self.job.output.stage(f"search-finalist-{key_of(pattern)}", train)
        shutil.rmtree(job.output.training, ignore_errors=True)
        return job.output.path / "adapter"

    def _confirm(self, candidate: Candidate, evaluate: Callable[[], Results]) -> Record:
        job, pattern, adapter = self.job, candidate.pattern, None
        say(f"Confirming {self._name(candidate)} on data that the search did not see")
        self.screen.release()
        settings = {"calibration_steps": job.calibration_steps, "training_steps": 0}
        if candidate.trained:
            adapter = shutil.copytree(self.train(pattern), job.output.path / "adapter", dirs_exist_ok=True)
            settings = job.output.result(f"search-finalist-{key_of(pattern)}")
        save_checkpoint(job, pattern, adapter)
        results = evaluate()
        found = shortfalls(results, self.keep, with_perplexity=True) if self.keep else []
        if found:
            say(f"Not confirmed: {'; '.join(found)}")
        result = self.about(candidate) | {"kept": keeping.shares(results), "shortfalls": found}
        return {"pattern": pattern.to_dict(), "settings": settings, "result": result}

    def _withdraw(self) -> None:
        """The checkpoint that was not confirmed, and its measurements. The original's and the rivals' stay."""
        output = self.job.output
        for name in [*(output.result("saved") if output.is_done("saved") else []), "pattern.json", "adapter"]:
            path = output.path / name
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        output.forget(CONVERTED_STAGES, [])
