"""Running lm-eval tasks on a loaded model."""

import contextlib
import hashlib
import io
import random
import sys
import tempfile
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from ..data.prompts import undated_template
from ..errors import InputError


class _WithoutBars(io.TextIOBase):
    """A log, less the redrawn lines of progress bars."""

    def __init__(self, log: Any) -> None:
        self.log, self.in_bar = log, False

    def write(self, text: str) -> int:
        self.in_bar = text.startswith("\r") or (self.in_bar and not text.strip("\n\x1b[A"))
        return len(text) if self.in_bar else self.log.write(text)


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """lm-eval has no switch for its bars."""
    return contextlib.nullcontext() if sys.stderr.isatty() else contextlib.redirect_stderr(_WithoutBars(sys.stderr))


class _Wrapped(HFLM):
    def _create_tokenizer(self, pretrained: Any, tokenizer: Any, **_: Any) -> None:
        self.tokenizer = tokenizer  # lm-eval's own check refuses mistral_common's


class Harness:
    """Loads its tasks' data at once: a wrong name fails before any long work, and every model gets the same samples."""

    def __init__(self, names: list[str], tokenizer: Any, include_path: str | None, metadata: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        with tempfile.TemporaryDirectory() as folder, _quiet():
            tokenizer.save_pretrained(folder)  # RULER sizes its prompts with it, and would run a repository's code
            options = {"include_path": include_path, "metadata": {"tokenizer": folder, **metadata}}
            # Indexing lm-eval's own tasks takes seconds, so do without them if the user's folder has every name.
            self.manager = TaskManager(include_defaults=False, **options)
            self.own = set(self.manager.all_tasks)
            if not set(names) <= self.own:
                self.manager = TaskManager(**options)
            if unknown := [name for name in names if name not in self.manager.all_tasks]:
                raise InputError(
                    f"unknown lm-eval tasks: {', '.join(unknown)}; `lm-eval ls tasks` lists the known ones"
                )
            self.tasks = {name: self._load(name) for name in names}

    def _load(self, name: str) -> list[Any]:
        random.seed(0)  # for tasks that make up their data, as lm-eval's own command seeds them
        np.random.seed(1234)
        try:
            loaded = self.manager.load([name])
        except Exception as error:  # a task runs loading code of its own
            raise InputError(f"cannot load the lm-eval task {name}: {error}") from error
        return [loaded["groups"][name]] if name in loaded["groups"] else list(loaded["tasks"].values())

    def _each(self) -> list[tuple[str, Any]]:
        return [pair for tasks in self.tasks.values() for pair in self.manager.load(tasks)["tasks"].items()]

    def digest(self) -> str:
        """Changes when a task's documents do, in any split."""
        digest = hashlib.sha256()
        for name, task in self._each():
            for split, documents in sorted(task.dataset.items()):
                digest.update(repr((name, str(split))).encode())
                for document in documents:
                    digest.update(repr(document).encode())
        return digest.hexdigest()

    def check(self, max_length: int, num_fewshot: int | None) -> None:
        """Refuse now what lm-eval would stop at after the needle grid."""
        for name, task in self._each():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(f"{name} runs generated code; run it with lm_eval itself, which asks for consent")
            if (
                task.OUTPUT_TYPE == "generate_until"
                and (new := _to_generate(task.config.generation_kwargs)) >= max_length
            ):
                raise InputError(f"{name} generates up to {new} tokens, so max_length must be more, not {max_length}")
            try:
                shots = task.config.num_fewshot
                task.fewshot_context(
                    task.eval_docs[0], (shots if shots == 0 or num_fewshot is None else num_fewshot) or 0
                )
            except Exception as error:
                raise InputError(f"cannot build a prompt for the lm-eval task {name}: {error}") from error

    def run(
        self, name: str, model: Any, max_length: int, batch_size: int, unaffected: int, **options: Any
    ) -> dict[str, Any]:
        """The metrics of each task under `name`, and how many samples were longer than `unaffected`, or were cut."""
        has_prefix = self.tokenizer.bos_token_id is not None or self.tokenizer.eos_token_id is not None
        wrapped = _Wrapped(
            model,
            backend="causal",
            tokenizer=self.tokenizer,
            max_length=max_length,
            batch_size=batch_size,
            prefix_token_id=None if has_prefix else 0,
            enable_thinking=False,  # or Qwen3 spends its answer's tokens on thinking
            chat_template_args={"chat_template": undated_template(self.tokenizer)}
            if self.tokenizer.chat_template
            else {},
        )
        with _quiet():
            output = simple_evaluate(
                wrapped,
                tasks=self.tasks[name],
                task_manager=self.manager,
                bootstrap_iters=1000,
                use_cache=None,
                **options,
            )
        results = {}
        for task, values in output["results"].items():
            lengths = {
                sample["doc_id"]: max(_tokens(wrapped, request) for request in sample["arguments"])
                for sample in output["samples"].get(task, [])
            }.values()
            results[task] = {
                "metrics": _metrics(values, output["higher_is_better"].get(task) or {}),
                "own": name in self.own,
                "samples": len(lengths),
                "longer_than_window": sum(
                    min(given, max_length - reserved) > unaffected for given, reserved in lengths
                ),
                "longer_than_max_length": sum(given + reserved > max_length for given, reserved in lengths),
                "max_length": max_length,
            }
        return results


def _tokens(wrapped: HFLM, request: tuple[Any, ...]) -> tuple[int, int]:
    """The tokens that the model reads, and those that lm-eval keeps free for it to generate."""
    count = len(wrapped.tok_encode("".join(part for part in request if isinstance(part, str))))
    if isinstance(request[-1], dict):
        return count, _to_generate(request[-1])
    return count - (len(request) > 1), 0  # a continuation's last token is only predicted


def _to_generate(options: dict[str, Any]) -> int:
    return int(options.get("max_gen_toks", options.get("max_new_tokens", DEFAULT_MAX_GEN_TOKS)))


def _metrics(values: dict[str, Any], higher_is_better: dict[str, bool | None]) -> dict[str, dict[str, float | None]]:
    metrics = {}
    for key, value in values.items():
        name, _, kind = key.partition(",")
        unused_length = name.isdecimal() and value == -1  # how RULER marks one
        if kind and not name.endswith("_stderr") and isinstance(value, int | float) and not unused_length:
            error = values.get(f"{name}_stderr,{kind}")
            metrics[key.removesuffix(",none")] = {
                "value": float(value),
                "stderr": float(error) if isinstance(error, float) else None,
                "higher_is_better": higher_is_better.get(name),
            }
    return metrics
