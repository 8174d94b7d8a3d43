"""Reading an hf_swa adapter, and refusing it on a model with another pattern or none. Other adapters pass unchanged."""

from pathlib import Path
from typing import Any

from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

from ..errors import UnsupportedError
from ..hf.files import read_json
from ..spec.pattern import Pattern
from .names import KEY

SECTION = "hf_swa"
_from_dict, _load = PEFTHelper.from_dict, WorkerLoRAManager._load_adapter


def _from_guarded_dict(data: dict[str, Any]) -> Any:
    return _from_dict(data | data.get(SECTION, {}).get("stock", {}))


def _load_checked(manager: Any, request: Any) -> Any:
    adapter, data = _load(manager, request), getattr(request, "_peft_config", None)
    data = data or read_json(Path(get_adapter_absolute_path(request.lora_path), "adapter_config.json"))
    served = getattr(manager._adapter_manager.model.config, KEY, None)
    own, models = (section and Pattern.from_dict(section["pattern"]) for section in (data.get(SECTION), served))
    if own and own != models:
        raise UnsupportedError(
            f"the adapter {request.lora_name} was trained under an hf_swa pattern that this model does not have; "
            "serve the merged checkpoint, or a base made with `hf-swa patch BASE --pattern pattern.json`"
        )
    return adapter


PEFTHelper.from_dict, WorkerLoRAManager._load_adapter = staticmethod(_from_guarded_dict), _load_checked
