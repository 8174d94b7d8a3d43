"""The model card of a patched checkpoint."""

import html
import re
from importlib.resources import files
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData

from ..evaluation import summary
from ..evaluation.results import Results
from ..pattern import Pattern
from .licence import licence_of  # noqa: F401

PLACEHOLDER = "path/to/this/checkpoint"


def _text(value: Any) -> str:
    """Stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def _scores(results: Results) -> list[EvalResult]:
    def result(dataset: str, metric: str, value: float) -> EvalResult:
        return EvalResult("text-generation", re.sub(r"[^\w.-]", "_", dataset), dataset, metric, round(value, 4))

    scores = [
        result(f"hf_swa {name} beyond the window", "accuracy", accuracy["mean"])
        for name, task in results["summary"]["tasks"].items()
        if (accuracy := task["variants"][0]["beyond_window"]["accuracy"])
    ]
    for task, values in results["after"]["tasks"].items():
        scores += [result(task, name, metric["value"]) for name, metric in values["metrics"].items()]
    return scores


def model_card(
    pattern: Pattern, base: dict[str, Any], results: Results | None, head: str = "CausalLM", is_adapter: bool = False
) -> str:
    """`base` has the base model's `name`, `on_hub` and `license`; `results` may know them better."""
    base = results["model"] if results and (results["model"]["on_hub"] or not base["on_hub"]) else base
    generates = head.endswith(("CausalLM", "LMHeadModel"))
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation" if generates else None,
        tags=["hf_swa", "sliding-window"],
        base_model=base["name"] if base["on_hub"] else None,
        model_name=f"{base['name'].split('/')[-1]}-swa",
        eval_results=(results and _scores(results)) or None,
        **base["license"] or {},
    )
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["text"] = _text
    return environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8")).render(
        metadata=yaml.safe_dump(metadata.to_dict(), sort_keys=False),
        base=base,
        pattern=pattern,
        path=PLACEHOLDER,
        auto=generates and not is_adapter,
        results=results,
        verdict=results and summary.verdict(results),
        tables=results and summary.tables(results),
    )
