"""`hf_swa.load`."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from ..config import KEY, saved_pattern
from ..errors import InputError
from ..patching import patch
from . import adapters
from .auto import AUTO_CLASSES

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")


def load(path_or_repo: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a patched checkpoint, or an adapter saved from a patched model. Keywords go to `from_pretrained`."""
    path = os.fspath(path_or_repo)
    if path.startswith(("/", ".")) and not Path(path).is_dir():
        raise InputError(f"there is no folder {path}")
    hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
    if adapter_file := cached_file(path, adapters.CONFIG_FILE, _raise_exceptions_for_missing_entries=False, **hub):
        data = json.loads(Path(adapter_file).read_bytes())
        if KEY in data:
            return _load_adapter(path, data, hub, kwargs)
    config = transformers.AutoConfig.from_pretrained(path, **hub)
    if saved_pattern(config) is None:
        raise InputError(f"{path} holds no hf_swa pattern; load it with Transformers and call hf_swa.patch")
    return _auto_class((config.architectures or ["ForCausalLM"])[0]).from_pretrained(path, **kwargs)


def _load_adapter(path: str, data: dict[str, Any], hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    from peft import PeftConfig, PeftModel

    pattern, architecture, stock = adapters.from_saved(data)
    config = PeftConfig.from_peft_type(**stock)
    if not config.base_model_name_or_path:
        raise InputError(f"the adapter in {path} names no base model; set base_model_name_or_path in its config")
    for_peft = {name: kwargs.pop(name) for name in ("is_trainable", "adapter_name") if name in kwargs}
    options = {name: value for name, value in kwargs.items() if name != "subfolder"} | {"revision": config.revision}
    base = _auto_class(architecture).from_pretrained(config.base_model_name_or_path, **options)
    return PeftModel.from_pretrained(patch(base, pattern), path, config=config, **hub, **for_peft)


def _auto_class(architecture: str) -> Any:
    name = architecture.replace("LMHeadModel", "ForCausalLM")
    heads = [auto for auto in AUTO_CLASSES if name.endswith(auto.removeprefix("AutoModel"))]
    return getattr(transformers, max(heads, key=len))
