"""Running lm-eval tasks on a loaded model."""

from typing import Any

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from ..errors import InputError


class Harness:
    """Loads its tasks and their data at once, so that a wrong name fails before any long work."""

    def __init__(self, tasks: list[str], include_path: str | None, limit: int | None, num_fewshot: int | None) -> None:
        self.tasks, self.limit, self.num_fewshot = tasks, limit, num_fewshot
        # Indexing lm-eval's own tasks takes seconds, so do without them if the user's folder has every name.
        self.manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(tasks) <= set(self.manager.all_tasks):
            self.manager = TaskManager(include_path=include_path)
        if unknown := [task for task in tasks if task not in self.manager.all_tasks]:
            raise InputError(f"unknown lm-eval tasks: {', '.join(unknown)}; `lm-eval ls tasks` lists the known ones")
        try:
            self.manager.load(list(tasks))
        except Exception as error:  # a task runs loading code of its own
            raise InputError(f"cannot load the lm-eval tasks {', '.join(tasks)}: {error}") from error

    def run(self, model: Any, tokenizer: Any, max_length: int, unaffected: int) -> dict[str, Any]:
        """Each task's metrics, with how many samples were longer than `unaffected` tokens, or were cut."""
        has_prefix = tokenizer.bos_token_id is not None or tokenizer.eos_token_id is not None
        wrapped = HFLM(model, tokenizer=tokenizer, max_length=max_length, prefix_token_id=None if has_prefix else 0)
        output = simple_evaluate(
            wrapped,
            tasks=list(self.tasks),
            task_manager=self.manager,
            limit=self.limit,
            num_fewshot=self.num_fewshot,
            bootstrap_iters=1000,
        )
        results = {}
        for task, values in output["results"].items():
            lengths = {
                sample["doc_id"]: max(_tokens(wrapped, request) for request in sample["arguments"])
                for sample in output["samples"].get(task, [])
            }.values()
            results[task] = {
                "metrics": _metrics(values),
                "samples": len(lengths),
                "longer_than_window": sum(length > unaffected for length in lengths),
                "longer_than_max_length": sum(length > max_length for length in lengths),
                "max_length": max_length,
            }
        return results


def _tokens(wrapped: HFLM, request: tuple[Any, ...]) -> int:
    return len(wrapped.tok_encode("".join(part for part in request if isinstance(part, str))))


def _metrics(values: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    metrics = {}
    for key, value in values.items():
        name, _, kind = key.partition(",")
        if kind and not name.endswith("_stderr") and isinstance(value, int | float):
            error = values.get(f"{name}_stderr,{kind}")
            metrics[key.removesuffix(",none")] = {
                "value": float(value),
                "stderr": float(error) if isinstance(error, float) else None,
            }
    return metrics
