"""Saving so that the folder holds a whole checkpoint at every moment: the earlier one, and then the new one."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..errors import InputError
from ..runtime.attachment import attachment_of
from .bars import no_bars_in_a_log
from .config import BASE_KEY
from .files import CONFIG, INDEX, POINTER, SEEN, WEIGHTS, is_weight_file, read_json
from .origin import commit_of, origin_of

STAGING = ".hf-swa-saving-"
BRIDGE = "hf-swa-saving-"  # not hidden: the checkpoint may depend on these, and `cp folder/*` must take them
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FOR_THE_HUB = ("commit_message", "create_pr", "private", "token")
_is_pushing = ContextVar("is_pushing", default=False)


def save_pretrained(
    model: Any, original: Callable[..., Any], /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    folder, attachment = Path(save_directory), attachment_of(model.base_model)
    if kwargs.get("distributed_checkpoint"):  # every process writes a part of it
        return original(save_directory, *args, **kwargs)
    if folder.is_file():
        raise InputError(f"cannot save to {folder}: it is a file, not a folder")
    origin, base = attachment.origin if attachment else None, getattr(model.config, BASE_KEY, None)
    if origin and base and base["name"] == origin["name"]:
        base["revision"] = base["revision"] or commit_of(origin)
    push, repo = kwargs.pop("push_to_hub", False), kwargs.pop("repo_id", folder.resolve().name)
    with staged(folder) as staging, _own_names(model), no_bars_in_a_log():
        original(staging, *args, **kwargs)
        written = [path.name for path in staging.glob("*")]  # of several processes, only one writes
        if origin and origin["seen"] and CONFIG in written and not _is_pushing.get():
            (staging / SEEN).write_bytes(origin["seen"])
    if origin and origin["folder"] and CONFIG in written and Path(origin["folder"]).resolve() == folder.resolve():
        origin.pop("record", None)
        origin |= origin_of(model) or {}  # later adapters belong to what is there now
    if push and written:
        model.push_to_hub(repo, **{name: kwargs[name] for name in _FOR_THE_HUB if name in kwargs})
    return None


def push_to_hub(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Transformers uploads all that a save writes, and the record of trained text is private."""
    before = _is_pushing.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_pushing.reset(before)


@contextlib.contextmanager
def _own_names(model: Any) -> Iterator[None]:
    """Transformers undoes every conversion of the load. A `key_mapping` must stay done, as no config records it."""
    used = getattr(model, "_weight_conversions", None)
    if not used:
        yield
        return
    own = get_model_conversion_mapping(model, hf_quantizer=getattr(model, "hf_quantizer", None))
    known = [each.source_patterns for each in own]

    def is_undone(conversion: Any) -> bool:
        if type(conversion) is WeightRenaming:
            return conversion.source_patterns in known
        # Reading bitsandbytes weights has no inverse, and needs none.
        return not any(type(step).__name__.startswith("Bnb") for step in getattr(conversion, "operations", ()))

    model._weight_conversions = list(filter(is_undone, used))
    try:
        yield
    finally:
        model._weight_conversions = used


@contextlib.contextmanager
def write_errors(folder: str | os.PathLike[str]) -> Iterator[None]:
    """One OSError for a disk that has no room. safetensors and tokenizers raise errors of their own."""
    try:
        yield
    except Exception as error:
        found = re.search(r"\(os error (\d+)\)", str(error))
        code = int(found[1]) if found else getattr(error, "errno", None)
        if code not in NO_ROOM:
            raise
        raise OSError(code, f"cannot save to {folder}: {os.strerror(code)}. Make room, and try again") from error


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to write to. If nothing fails, its files then replace those of their names in `folder`."""
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))
        bridge = f"{BRIDGE}{staging.name.removeprefix(STAGING)}."
        try:
            yield staging
            names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
            for name in names:
                _flush(staging / name)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            has_weights = CONFIG in names and (WEIGHTS in names or INDEX in names)
            if needs_bridge := has_weights and (folder / CONFIG).exists():
                _build_bridge(staging, folder, bridge, [name for name in names if is_weight_file(name)])
        except BaseException:
            _remove([staging, *folder.glob(f"{bridge}*")])
            raise
    if needs_bridge:
        (folder / f"{bridge}{CONFIG}").replace(folder / CONFIG)
    if has_weights:  # the earlier checkpoint's, which Transformers might prefer
        _remove([path for path in folder.iterdir() if is_weight_file(path.name) and path.name not in names])
    for name in sorted(names, key=lambda name: name == CONFIG):  # the config is what makes the folder this checkpoint
        (staging / name).replace(folder / name)
    _remove([*folder.glob(f"{STAGING}*"), *folder.glob(f"{BRIDGE}*")] if has_weights else [staging])


def _build_bridge(staging: Path, folder: Path, prefix: str, weights: list[str]) -> None:
    """Several files cannot change at once. So one rename puts in a config that points at second names of them."""
    for name in weights:
        if name == INDEX:
            index = read_json(staging / name)
            index["weight_map"] = {key: prefix + file for key, file in index["weight_map"].items()}
            _write(folder / (prefix + name), index)
            continue
        try:
            os.link(staging / name, folder / (prefix + name))
        except OSError:  # a file system without hard links
            _flush(shutil.copyfile(staging / name, folder / (prefix + name)))
    pointer = {POINTER: prefix + (INDEX if INDEX in weights else WEIGHTS)}
    _write(folder / (prefix + CONFIG), read_json(staging / CONFIG) | pointer)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _write(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=2), encoding="utf-8")
    _flush(path)


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
