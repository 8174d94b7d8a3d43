"""Teaching Transformers' Auto classes to load a patched checkpoint as a patched model."""

from typing import Any

import transformers

from ..config import BASE_KEY, saved_pattern, without_pattern
from ..patching import patch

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


class _Loader:
    """Stands for a model class in an Auto class: builds the stock model, then patches it."""

    stock: Any

    @classmethod
    def from_pretrained(cls, *args: Any, config: Any, **kwargs: Any) -> Any:
        loaded = cls.stock.from_pretrained(*args, config=without_pattern(config), **kwargs | {"use_safetensors": True})
        _restore(loaded[0] if isinstance(loaded, tuple) else loaded, config)
        return loaded

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _restore(cls.stock._from_config(without_pattern(config), **kwargs), config)


def _restore(model: Any, saved: Any) -> Any:
    fields = vars(patch(model, saved_pattern(saved)).config)
    fields.pop(BASE_KEY, None)  # `patch` took the checkpoint for its own base
    fields.update({BASE_KEY: vars(saved)[BASE_KEY]} if BASE_KEY in vars(saved) else {})
    return model


def register(patched_config: Any, stock_config: Any) -> None:
    for name in AUTO_CLASSES:
        auto = getattr(transformers, name)
        if stock := auto._model_mapping.get(stock_config, None):
            auto.register(patched_config, type(stock.__name__, (_Loader,), {"stock": stock}))
    if tokenizer := transformers.TOKENIZER_MAPPING.get(stock_config, None):
        transformers.TOKENIZER_MAPPING.register(patched_config, tokenizer)
