"""Inspect every causal architecture of the installed Transformers, and write the lists in docs/models.md.

tests/models/test_sweep.py compares each one that is accepted with a reference.
"""

import contextlib
import re
from collections import defaultdict
from importlib.metadata import version
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_swa import UnsupportedError
from hf_swa.models.inspection import model_spec

from .miniatures import miniature_config
from .pages import fill

MULTIMODAL = ("llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")  # not listed as causal
EXAMPLES = 3


def names() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})


def config_of(name: str) -> Any:
    """None for the few that have no working defaults."""
    for make in (miniature_config, lambda name: CONFIG_MAPPING[name]()):
        with contextlib.suppress(Exception):
            return (config := make(name)).get_text_config() and config
    return None


def main() -> None:
    accepted, refused = defaultdict(list), defaultdict(list)
    for name, config in ((name, config) for name in names() if (config := config_of(name))):
        try:
            spec = model_spec(config)
        except UnsupportedError as error:
            refused[re.findall(r"(?s)uses (.*?)(?: \(|, which)", str(error))[0]].append(f"`{name}`")
        else:
            kind = "Encoders" if spec.is_encoder else "Multimodal" if spec.media_inputs else "Causal"
            accepted[kind].append(f"`{name}`")
    lines = [f"- **{kind}** ({len(found)}): {', '.join(found)}" for kind, found in sorted(accepted.items())]
    fill("models.md", "supported", f"With Transformers {version('transformers')}:\n\n" + "\n".join(lines))
    rows = [
        f"| {feature[0].upper()}{feature[1:]} | {len(found)} | {', '.join(found[:EXAMPLES])} |"
        for feature, found in sorted(refused.items(), key=lambda item: -len(item[1]))
    ]
    fill("models.md", "refused", "\n".join(["| The model uses | Architectures | Such as |", "|---|---|---|", *rows]))


if __name__ == "__main__":
    main()
