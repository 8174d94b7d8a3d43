"""The `architectures` of a patched checkpoint's config.

TRL and `transformers serve` load with `getattr(transformers, config.architectures[0])`. A family's own class knows no
pattern, so a config that has been read names the Auto class that builds that class and patches it.
"""

from typing import Any

import transformers

AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForPreTraining",
    "AutoModelForQuestionAnswering",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
)


def stock_classes(model_type: str) -> dict[str, Any]:
    """The class that each Auto class builds for an unpatched model of this type."""
    config = transformers.CONFIG_MAPPING[model_type]
    found = {name: getattr(transformers, name)._model_mapping.get(config, None) for name in AUTO_CLASSES}
    return {name: stock for name, stock in found.items() if stock}


def as_auto(names: list[str] | None, model_type: str) -> list[str] | None:
    autos = {stock.__name__: auto for auto, stock in reversed(stock_classes(model_type).items())}
    return names and [autos.get(name, name) for name in names]


def as_stock(names: list[str] | None, model_type: str) -> list[str] | None:
    stocks = stock_classes(model_type)
    return names and [stocks[name].__name__ if name in stocks else name for name in names]
