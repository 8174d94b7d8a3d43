"""`hf_swa.load`."""

import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from ..errors import InputError
from ..models.families import GEMMA_3_KEYS
from . import adapters
from .architectures import AUTO_CLASSES
from .auto import check_loaded
from .config import KEY, saved_pattern
from .files import CONFIG, read_json
from .origin import check_base, find_commit
from .patching import patch

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")


def load(path_or_repo: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a patched checkpoint, or an adapter saved from a patched model. Keywords go to `from_pretrained`."""
    path = os.fspath(path_or_repo)
    if path.startswith(("/", ".")) and not Path(path).is_dir():
        raise InputError(f"there is no folder {path}")
    hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
    if adapter_file := cached_file(path, adapters.CONFIG_FILE, _raise_exceptions_for_missing_entries=False, **hub):
        data = read_json(Path(adapter_file))
        if KEY in data:
            return _load_adapter(path, data, hub, kwargs)
    config = transformers.AutoConfig.from_pretrained(path, **hub)
    if saved_pattern(config) is None:
        raise InputError(f"{path} holds no hf_swa pattern; load it with Transformers and call hf_swa.patch")
    return _auto_class((config.architectures or ["ForCausalLM"])[0]).from_pretrained(path, **kwargs)


def _load_adapter(path: str, data: dict[str, Any], hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    from peft import PeftConfig, PeftModel

    saved = adapters.from_saved(data)
    config = PeftConfig.from_peft_type(**saved.stock)
    if not config.base_model_name_or_path:
        raise InputError(f"the adapter in {path} names no base model; set base_model_name_or_path in its config")
    for_peft = {name: kwargs.pop(name) for name in ("is_trainable", "adapter_name") if name in kwargs}
    options = {name: value for name, value in kwargs.items() if name not in ("subfolder", "revision")}
    base = _load_base(config.base_model_name_or_path, config.revision, saved, options)
    return PeftModel.from_pretrained(patch(base, saved.pattern), path, config=config, **hub, **for_peft)


def _load_base(name: str, revision: str | None, saved: adapters.Saved, options: dict[str, Any]) -> Any:
    access = {key: options[key] for key in ("cache_dir", "token", "local_files_only") if key in options}
    if not Path(name).is_dir():
        if name.startswith(("/", ".")) or name.count("/") > 1:
            raise InputError(f"the adapter's base model is not at {name}; set base_model_name_or_path in its config")
        revision = revision or (saved.base and find_commit(name, saved.base, **access)) or None
    if (file := cached_file(name, CONFIG, revision=revision, **access)) is None:
        raise InputError(f"the adapter's base model {name} has no {CONFIG}")
    loader, folder = _auto_class(saved.architecture), Path(file).parent
    if saved.architecture == "Gemma3ForCausalLM" and read_json(Path(file)).get("model_type") == "gemma3":
        loader, options = transformers.Gemma3ForCausalLM, {"key_mapping": GEMMA_3_KEYS} | options
    base, report = loader.from_pretrained(name, revision=revision, output_loading_info=True, **options)
    if saved.base:
        check_base(name, folder, saved.base)
    check_loaded(base, report, name)
    return base


def _auto_class(architecture: str) -> Any:
    if architecture in AUTO_CLASSES:
        return getattr(transformers, architecture)
    name = architecture.replace("LMHeadModel", "ForCausalLM")
    heads = [auto for auto in AUTO_CLASSES if name.endswith(auto.removeprefix("AutoModel"))]
    return getattr(transformers, max(heads, key=len))
