"""Teaching Transformers' Auto classes to load a patched checkpoint as a patched model."""

from typing import Any

import transformers

from ..errors import InputError
from ..models.families import GEMMA_3_KEYS
from .architectures import stock_classes
from .config import BASE_KEY, LEFT_OUT_KEY, saved_pattern, without_pattern
from .patching import patch


class _Loader:
    """Stands for a model class in an Auto class: builds the stock model, then patches it."""

    stock: Any

    @classmethod
    def from_pretrained(cls, path: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        options = kwargs | {"config": without_pattern(config), "use_safetensors": True, "output_loading_info": True}
        if config.model_type == "gemma3_text":  # some stored ones keep the names of the model that reads images
            options["key_mapping"] = kwargs.get("key_mapping") or GEMMA_3_KEYS
        model, report = cls.stock.from_pretrained(path, *args, **options)
        check_loaded(model, report, path)
        _restore(model, config)
        return (model, report) if kwargs.get("output_loading_info") else model

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _restore(cls.stock._from_config(without_pattern(config), **kwargs), config)


def check_loaded(model: Any, report: dict[str, Any], path: Any) -> None:
    """Transformers only logs that it left weights random. That is right for a new head alone."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix) and "pooler." not in key):
        raise InputError(f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}")


def _restore(model: Any, saved: Any) -> Any:
    fields = vars(patch(model, saved_pattern(saved)).config)
    fields.pop(BASE_KEY, None)  # `patch` took the checkpoint for its own base
    fields.update({key: vars(saved)[key] for key in (BASE_KEY, LEFT_OUT_KEY) if key in vars(saved)})
    return model


def register(patched_config: Any, stock_config: Any) -> None:
    for name, stock in stock_classes(stock_config.model_type).items():
        getattr(transformers, name).register(patched_config, type(stock.__name__, (_Loader,), {"stock": stock}))
    if tokenizer := transformers.TOKENIZER_MAPPING.get(stock_config, None):
        transformers.TOKENIZER_MAPPING.register(patched_config, tokenizer)
