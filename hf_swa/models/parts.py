"""Finding the Transformers models in an object, and the classes that build a config."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from ..errors import InputError

# Each Auto class, and its table from configs to models. Where two build one class, the first stands for it.
AUTO_CLASSES = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForMultipleChoice": "MODEL_FOR_MULTIPLE_CHOICE_MAPPING",
    "AutoModelForNextSentencePrediction": "MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING",
    "AutoModelForPreTraining": "MODEL_FOR_PRETRAINING_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def stock_classes(config_class: type) -> dict[str, Any]:
    """The class that each Auto class builds for an unpatched model with such a config."""
    found = {name: getattr(transformers, table).get(config_class, None) for name, table in AUTO_CLASSES.items()}
    return {name: stock for name, stock in found.items() if isinstance(stock, type)}


def transformers_models(model: Any) -> list[Any]:
    """The Transformers model inside any wrappers (PEFT, DDP, compile), and then its base model if it has a head."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    top = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if top is None:
        raise InputError(f"expected a Transformers model, got {type(model).__name__}")
    base = next((module for module in top.base_model.modules() if isinstance(module, PreTrainedModel)), top)
    return [top] if base is top else [top, base]


def code_of(module: nn.Module) -> str:
    forward = type(module).forward
    return f"{forward.__module__}.{forward.__qualname__}"


def stock_config(config: Any) -> Any:
    """A patched model's config gives its own stock form."""
    return config.without_pattern() if hasattr(config, "without_pattern") else config


def is_encoder(config: Any) -> bool:
    kind = type(stock_config(config))
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    return is_masked and not getattr(config, "is_decoder", False)


def auto_class(config: Any) -> Any:
    """The Auto class that loads a language model of this config whole, with any towers for images or sound."""
    config = stock_config(config)
    classes = stock_classes(type(config))
    is_text = config.get_text_config() is config and "AutoModelForCausalLM" in classes
    if "AutoModelForImageTextToText" in classes and not is_text:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
