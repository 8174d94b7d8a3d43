"""Our model type in AutoConfig. This may run in the midst of Transformers' own imports, so it needs little."""

from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

from .files import MODEL_TYPE


class CheckpointConfig(PreTrainedConfig):
    """Reads a patched checkpoint's config, and hands over to its architecture's. Saved stubs import it by this name."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        from .loading import read_config

        return read_config(config_dict, **kwargs)


AutoConfig.register(MODEL_TYPE, CheckpointConfig)
