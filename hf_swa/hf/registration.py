"""Our model type in AutoConfig. This may run in the midst of Transformers' own imports, so it needs little."""

from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

MODEL_TYPE = "needs_import_hf_swa"


class CheckpointConfig(PreTrainedConfig):
    """Reads a patched checkpoint's config, and hands over to its family's. Saved stubs import it by this name."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        from .config import from_saved

        return from_saved(config_dict, **kwargs)


AutoConfig.register(MODEL_TYPE, CheckpointConfig)
