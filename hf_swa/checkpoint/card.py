"""The model card of a converted checkpoint."""

import html
import re

import yaml

from ..evaluation import summary

TEMPLATE = """\
---
{metadata}---

# {name}, with a sliding window

{verdict}

## Load it

This checkpoint needs the `hf_swa` plugin for Transformers. Without it, loading stops with an error.

```python
import hf_swa

model = hf_swa.load("path/to/this/checkpoint")
```

## Before and after

| Measure | Before | After |
|---|--:|--:|
{rows}

![Needle accuracy by length and depth; needles above the orange line lie beyond the window](needles.png)

![Dark KV heads keep full attention](heads.png)

`report.html` gives the method, and `results.json` every measurement.

## Limits

- A window does not lengthen what the model can recall. Beyond it, recall rests on the full-attention heads.
- The grid tests recall of single facts, up to {longest:,} tokens. Measure your own task before you rely on it.
- The base model's licence applies.
"""


def _text(value: str) -> str:
    """Stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", html.escape(" ".join(value.split()), quote=False))


def model_card(results: summary.Results) -> str:
    model = results["model"]
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["hf_swa", "sliding-window"]}
    return TEMPLATE.format(
        metadata=yaml.safe_dump(metadata | ({"base_model": model["name"]} if model["on_hub"] else {})),
        name=_text(model["name"]),
        verdict="\n".join(f"- {_text(line)}" for line in summary.verdict(results)),
        rows="\n".join(f"| {' | '.join(map(_text, row))} |" for row in summary.table(results)),
        longest=results["settings"]["lengths"][-1],
    )
