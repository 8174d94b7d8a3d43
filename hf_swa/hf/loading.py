"""`hf_swa.load`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from ..errors import InputError
from ..models.exceptions import row_of
from ..models.parts import AUTO_CLASSES
from . import adapters
from .auto import Loader, check_loaded, register
from .config import KEY, class_of_saved, patched_class, saved_pattern, stock_fields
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
    if KEY in (data := _read_if_there(path, adapters.CONFIG_FILE, hub)):
        return _load_adapter(path, data, hub, kwargs)
    data = _read_if_there(path, CONFIG, hub) if kwargs.get("trust_remote_code") else {}
    if KEY in data and "auto_map" in stock_fields(data):
        return _load_with_code(path, data, hub, kwargs)
    config = transformers.AutoConfig.from_pretrained(path, **hub)
    if saved_pattern(config) is None:
        raise InputError(f"{path} holds no hf_swa pattern; load it with Transformers and call hf_swa.patch")
    return _auto_class((config.architectures or ["ForCausalLM"])[0]).from_pretrained(path, **kwargs)


def read_config(data: dict[str, Any], **kwargs: Any) -> Any:
    """A saved config, with the arguments and result of Transformers' `from_dict`. Auto classes can then load it."""
    register(kind := class_of_saved(data), patch)
    return kind.from_dict(data, **kwargs)


def _read_if_there(path: str, name: str, hub: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(OSError):
        return read_json(Path(file)) if (file := cached_file(path, name, **hub)) else {}
    return {}


def _load_with_code(path: str, data: dict[str, Any], hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    stock = stock_fields(data)
    classes, access = stock["auto_map"], {name: value for name, value in hub.items() if name != "subfolder"}
    own = classes.get("AutoConfig")
    kind = (
        get_class_from_dynamic_module(own, path, **access) if own else transformers.CONFIG_MAPPING[stock["model_type"]]
    )
    name = next((name for name in classes.values() if name.rpartition(".")[2] in data["architectures"]), None)
    if name is None:
        raise InputError(f"the config of {path} does not say which file holds {data['architectures'][0]}")
    model_class: Any = get_class_from_dynamic_module(name, path, **access)
    model_class.register_for_auto_class(next(auto for auto, each in classes.items() if each == name))
    if own:
        kind.register_for_auto_class()
    config, options = patched_class(kind, True).from_dict(data, return_unused_kwargs=True, **kwargs)
    return Loader(model_class, patch).from_pretrained(path, config=config, **options | hub)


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
    if loader is transformers.AutoModelForCausalLM and "text_config" in read_json(Path(file)):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.get("trust_remote_code"))
        if not saved_pattern(config) and (names := row_of(config).key_mapping):  # the adapter is of its text model
            loader, options = getattr(transformers, saved.architecture), {"key_mapping": names} | options
    base, report = loader.from_pretrained(name, revision=revision, output_loading_info=True, **options)
    if saved.base:
        check_base(name, folder, saved.base)
    check_loaded(base, report, name)
    return base


def _auto_class(architecture: str) -> Any:
    if architecture in AUTO_CLASSES:
        return getattr(transformers, architecture)
    name = architecture.replace("LMHeadModel", "ForCausalLM").replace("ConditionalGeneration", "ImageTextToText")
    heads = [auto for auto in AUTO_CLASSES if name.endswith(auto.removeprefix("AutoModel"))]
    return getattr(transformers, max(heads, key=len))
