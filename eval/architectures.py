"""Try `patch` on every causal architecture of the installed Transformers, and write the lists in docs/models.md.

The tests compare each architecture that it accepts with the dense reference.
"""

import contextlib
import re
import warnings
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_swa

from .pages import fill


def causal_types() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _model(name: str, build: bool) -> Any:
    """Without weights. If it is not built, or cannot be from its defaults, a bare model that has its config."""
    try:
        config = CONFIG_MAPPING[name]()
    except Exception:  # a few configs have no defaults
        config = object.__new__(CONFIG_MAPPING[name])
    if name == "ministral":  # whose defaults leave it unset
        config.head_dim = 128
    if build:
        with contextlib.suppress(Exception), torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)
    model = object.__new__(PreTrainedModel)
    torch.nn.Module.__init__(model)
    model.config, model.base_model_prefix = config, "model"
    return model


def refusal(name: str, build: bool) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            hf_swa.patch(_model(name, build), window=8)
        except hf_swa.UnsupportedError as error:
            return str(error)
    return None


def main() -> None:
    groups = defaultdict(list)
    for name in causal_types():
        reason = refusal(name, build=True)
        assert reason is None or "this " in reason or "architecture" in reason, f"{name}: {reason}"
        feature = reason and re.search(r"uses (.*), which", reason)
        groups[
            "Supported" if not reason else f"Refused for {feature[1]}" if feature else "Refused as not in the table"
        ].append(name)
    order = sorted(groups, key=lambda title: (title != "Supported", title == "Refused as not in the table"))
    lines = [f"- **{title}** ({len(groups[title])}): {', '.join(f'`{x}`' for x in groups[title])}" for title in order]
    fill("models.md", "sweep", f"With Transformers {version('transformers')}:\n\n" + "\n".join(lines))


if __name__ == "__main__":
    main()
