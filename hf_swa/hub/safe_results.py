"""The results as they may be published: measurements, and the few texts that hf_swa itself chose."""

import re
from typing import Any

from ..evaluation.results import Results, summarize

# Numbers are safe. Text is copied only from these fields.
MODEL_TEXT = ("revision", "license")
SETTINGS_TEXT = (
    *("text", "needle_tasks", "prompts", "hop_distance", "threshold"),
    *("dtype", "objective", "effort", "weights", "spot_checks"),
)
ENVIRONMENT = ("hardware", "hf_swa", "python", "transformers", "torch", "peft", "lm_eval")
SIDE_TEXT = ("task", "weights", "kv_dtype")  # a built-in needle task, a digest, and a pattern's format
LOCAL_MODEL = "A local model"
_is_our_name = re.compile(
    r"converted|\d-bit cache|full attention|window( \+ sinks| \d+(, \d+ sinks, \d+ full)?)?( \(\d+\))?"
).fullmatch


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else value is None or isinstance(value, int | float)


def _measurements(value: Any) -> Any:
    if isinstance(value, list):
        return [_measurements(each) for each in value if not isinstance(each, str)]
    if isinstance(value, dict):
        return {
            key: _measurements(each) for key, each in value.items() if key in SIDE_TEXT or not isinstance(each, str)
        }
    return value


def _fields(data: dict[str, Any], text: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key in text or _is_numeric(value)}


def safe_results(results: Results) -> Results:
    """Without the user's own texts, anything about their prompts, a search's record, or local files' names."""
    model, names = results["model"], dict[str, str]()

    def rename(name: str) -> str:
        return name if _is_our_name(name) else names.setdefault(name, f"variant {len(names) + 1}")

    def side(record: Any) -> Any:
        return record and {"name": rename(record["name"])} | _measurements(record)

    title = {"name": model["name"] if model["on_hub"] else LOCAL_MODEL}
    safe = {
        "format_version": results["format_version"],
        "model": title | _fields(model, MODEL_TEXT),
        "pattern": results["pattern"],
        "settings": _fields(results["settings"], SETTINGS_TEXT),
        "environment": _fields(results["environment"], ENVIRONMENT),
        "before": title | _measurements(results["before"]),
        "after": side(results["after"]),
        "variants": [side(each) for each in results["variants"]],
        "rivals": [side(each) for each in results["rivals"]],
        "prompts": None,
        "by_position": {rename(name): _measurements(points) for name, points in results["by_position"].items()},
    }
    safe |= {"serving": _measurements(results["serving"])} if "serving" in results else {}
    return safe | {"summary": summarize(safe)}
