"""Teaching Transformers' Auto classes to load a patched checkpoint as a patched model."""

from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from ..config import MODEL_TYPE, from_saved, saved_pattern, without_pattern
from ..patching import patch

AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForQuestionAnswering",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
)


class SavedConfig(PreTrainedConfig):
    """Stands for our model type in AutoConfig, and hands over to the family's config."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return from_saved(config_dict, **kwargs)


class _Loader:
    """Stands for a model class in an Auto class: builds the stock model, then patches it."""

    stock: Any

    @classmethod
    def from_pretrained(cls, *args: Any, config: Any, **kwargs: Any) -> Any:
        loaded = cls.stock.from_pretrained(*args, config=without_pattern(config), **kwargs)
        patch(loaded[0] if isinstance(loaded, tuple) else loaded, saved_pattern(config))
        return loaded

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        return patch(cls.stock._from_config(without_pattern(config), **kwargs), saved_pattern(config))


def register(patched_config: Any, stock_config: Any) -> None:
    for name in AUTO_CLASSES:
        auto = getattr(transformers, name)
        if stock := auto._model_mapping.get(stock_config, None):
            auto.register(patched_config, type(stock.__name__, (_Loader,), {"stock": stock}))
    if tokenizer := transformers.TOKENIZER_MAPPING.get(stock_config, None):
        transformers.TOKENIZER_MAPPING.register(patched_config, tokenizer)


AutoConfig.register(MODEL_TYPE, SavedConfig)
