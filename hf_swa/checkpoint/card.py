"""The model card of a patched checkpoint."""

import contextlib
import html
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download

from ..evaluation import summary
from ..evaluation.results import Results
from ..pattern import Pattern

PLACEHOLDER = "path/to/this/checkpoint"


def licence_of(model: str | None) -> dict[str, Any] | None:
    """The licence fields of a Hub model's or a folder's card, if it can be had."""
    with contextlib.suppress(Exception):  # no card, no network, or a card that does not parse
        path = Path(model, "README.md") if model and Path(model).exists() else hf_hub_download(model or "", "README.md")
        data = ModelCard(Path(path).read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
        found = {key: data[key] for key in ("license", "license_name", "license_link") if data.get(key)}
        if model and not str(found.get("license_link", "http")).startswith("http"):  # a file beside that card
            link = found.pop("license_link")
            found |= (
                {} if Path(model).exists() else {"license_link": f"https://huggingface.co/{model}/blob/main/{link}"}
            )
        return found or None
    return None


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
