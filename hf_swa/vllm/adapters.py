"""Refusing an hf_swa adapter on a model with another pattern, or none. vLLM would take it for any LoRA adapter."""

import functools
from pathlib import Path
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

from ..errors import UnsupportedError
from ..hf.files import read_json
from ..spec.pattern import Pattern
from .names import KEY

_load = WorkerLoRAManager._load_adapter


@functools.wraps(_load)
def _load_checked(manager: Any, request: Any) -> Any:
    adapter = _load(manager, request)
    if getattr(request, "_peft_config", None) is None:  # it came from a folder
        section = read_json(Path(get_adapter_absolute_path(request.lora_path), "adapter_config.json")).get("hf_swa")
        served = getattr(manager._adapter_manager.model.config, KEY, None)
        if section and Pattern.from_dict(section["pattern"]) != (served and Pattern.from_dict(served["pattern"])):
            raise UnsupportedError(
                f"the adapter {request.lora_name} was trained under an hf_swa pattern that this model does not have; "
                "serve the merged checkpoint, or a base made with `hf-swa patch BASE --pattern pattern.json`"
            )
    return adapter


WorkerLoRAManager._load_adapter = _load_checked
