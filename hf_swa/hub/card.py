"""The model card of a patched checkpoint."""

import html
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..errors import InputError
from ..evaluation import summary
from ..evaluation.results import Results, longest, select
from ..spec.pattern import Pattern
from ..spec.serving import ARCHITECTURES
from .safe_results import LOCAL_MODEL, safe_results

PLACEHOLDER = "path/to/this/checkpoint"
_TOKEN = re.compile(r"\b(?:hf|api_org)_[A-Za-z0-9]{30,}")


def read_card(path: Path) -> str | None:
    """The card in a folder, which its owner may have written or edited. None for a form that a trainer filled in."""
    if not path.is_file():
        return None
    try:
        text = path.read_text(encoding="utf-8-sig")
        card = ModelCard(text)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(f"the metadata at the top of {path} is not valid: {error}") from error
    is_form = "generated_from_trainer" in str(card.data.get("tags")) or "[More Information Needed]" in text
    if is_form and "hf_swa.load" not in text:  # it names local paths, and does not say how to load this
        return None
    if found := _TOKEN.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"line {line} of {path} holds a Hub token, so nothing was sent; remove it")
    return text


def _text(value: Any) -> str:
    """Stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def _scores(results: Results) -> list[EvalResult]:
    def result(dataset: str, metric: str, value: float) -> EvalResult:
        return EvalResult("text-generation", re.sub(r"[^\w.-]", "_", dataset), dataset, metric, round(value, 4))

    length = longest(results)  # where the saving is stated
    scores = [
        result(f"hf_swa {name} beyond the window at {length} tokens", "accuracy", accuracy["mean"])
        for name, task in results["summary"]["tasks"].items()
        for cell in select(task["variants"][0]["lengths"], length=length)
        if (accuracy := cell["beyond_window"]["accuracy"])
    ]
    for task, values in results["after"]["tasks"].items():
        scores += [result(task, name, metric["value"]) for name, metric in values["metrics"].items()]
    return scores


def model_card(
    pattern: Pattern,
    base: dict[str, Any],
    results: Results | None,
    head: str = "CausalLM",
    is_adapter: bool = False,
    left_out: Sequence[str] = (),
    model_type: str | None = None,
) -> str:
    """`base` has the base model's `name`, `on_hub` and `license`; `results` may know them better.

    `model_type` is that of a whole checkpoint.
    """
    results = results and safe_results(results)
    base = results["model"] if results and (results["model"]["on_hub"] or not base["on_hub"]) else base
    name = base["name"] if base["on_hub"] else LOCAL_MODEL
    generates = head.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation" if generates else None,
        tags=["hf_swa", "sliding-window"],
        base_model=base["name"] if base["on_hub"] else None,
        model_name=f"{name.split('/')[-1] if base['on_hub'] else 'model'}-swa",
        eval_results=(results and _scores(results)) or None,
        **base["license"] or {},
    )
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["text"] = _text
    return environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8")).render(
        metadata=yaml.safe_dump(metadata.to_dict(), sort_keys=False),
        name=name,
        licence=base["license"],
        left_out=left_out,
        pattern=pattern,
        path=PLACEHOLDER,
        auto=generates and not is_adapter and not head.endswith("ConditionalGeneration"),
        served=generates and model_type in ARCHITECTURES,
        results=results,
        verdict=results and summary.verdict(results),
        tables=results and summary.tables(results),
    )
