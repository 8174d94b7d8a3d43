"""Teaching Transformers' Auto classes to load a patched checkpoint as a patched model."""

import functools
from collections.abc import Callable
from typing import Any

import transformers

from ..errors import InputError
from ..models.exceptions import row_of
from ..models.parts import stock_classes
from .config import BASE_KEY, LEFT_OUT_KEY, saved_pattern, without_pattern


class Loader:
    """Stands for a model class in an Auto class: builds the stock model, then patches it."""

    def __init__(self, stock: Any, patch: Callable[..., Any]) -> None:
        self.stock, self.patch = stock, patch
        self.__name__ = stock.__name__  # `pipeline` reads it

    def from_pretrained(self, path: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        options = kwargs | {"config": self._config(config), "use_safetensors": True, "output_loading_info": True}
        if config.get_text_config() is config and (names := row_of(config).key_mapping):
            options["key_mapping"] = kwargs.get("key_mapping") or names
        model, report = self.stock.from_pretrained(path, *args, **options)
        check_loaded(model, report, path)
        self._restore(model, config)
        return (model, report) if kwargs.get("output_loading_info") else model

    def _from_config(self, config: Any, **kwargs: Any) -> Any:
        return self._restore(self.stock._from_config(self._config(config), **kwargs), config)

    def _config(self, saved: Any) -> Any:
        """Of some checkpoints that also read images, AutoModelForCausalLM takes the text model alone."""
        config = without_pattern(saved)
        text = config.get_text_config()
        if text is config or getattr(self.stock, "config_class", None) is not type(text):
            return config
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
        return text

    def _restore(self, model: Any, saved: Any) -> Any:
        fields = vars(self.patch(model, saved_pattern(saved)).config)
        fields.pop(BASE_KEY, None)  # `patch` took the checkpoint for its own base
        fields.update({key: vars(saved)[key] for key in (BASE_KEY, LEFT_OUT_KEY) if key in vars(saved)})
        return model


def check_loaded(model: Any, report: dict[str, Any], path: Any) -> None:
    """Transformers only logs that it left weights random. That is right for a new head alone."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix) and "pooler." not in key):
        raise InputError(f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}")


@functools.cache
def register(patched_config: Any, patch: Callable[..., Any]) -> None:
    if patched_config.has_own_code:
        return
    for name, stock in stock_classes(patched_config.stock_class).items():
        getattr(transformers, name).register(patched_config, Loader(stock, patch), exist_ok=True)
    if tokenizer := transformers.TOKENIZER_MAPPING.get(patched_config.stock_class, None):
        transformers.TOKENIZER_MAPPING.register(patched_config, tokenizer, exist_ok=True)
