"""Saving so that the folder holds a whole checkpoint at every moment: the earlier one, and then the new one."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
STAGING = ".hf-swa-saving-"
is_weight_file = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json").fullmatch
_FOR_THE_HUB = ("commit_message", "create_pr", "private", "token")


def save_pretrained(
    model: Any, original: Callable[..., Any], /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    folder = Path(save_directory)
    if kwargs.get("distributed_checkpoint"):  # every process writes a part of it
        return original(save_directory, *args, **kwargs)
    if folder.is_file():
        raise InputError(f"cannot save to {folder}: it is a file, not a folder")
    push, repo = kwargs.pop("push_to_hub", False), kwargs.pop("repo_id", folder.resolve().name)
    with staged(folder) as staging:
        original(staging, *args, **kwargs)
        has_written = any(staging.iterdir())  # of several processes, only one does
    if push and has_written:
        model.push_to_hub(repo, **{name: kwargs[name] for name in _FOR_THE_HUB if name in kwargs})
    return None


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to write to. If nothing fails, its files then replace those of their names in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=folder))
    try:
        yield staging
        for path in filter(Path.is_file, staging.iterdir()):
            _flush(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    names = sorted((path.name for path in staging.iterdir()), key=lambda name: name == CONFIG)
    has_weights = CONFIG in names and (WEIGHTS in names or INDEX in names)
    if has_weights and (folder / CONFIG).exists():
        _bridge(staging, folder, [name for name in names if is_weight_file(name)])
    for path in list(folder.iterdir()) if has_weights else ():
        if is_weight_file(path.name) and path.name not in names:
            path.unlink()  # the earlier checkpoint's, and Transformers might prefer it
    for name in names:  # the config last: it is what makes the folder this checkpoint
        (staging / name).replace(folder / name)
    for leftover in list(folder.glob(f"{STAGING}*")) if has_weights else [staging]:
        shutil.rmtree(leftover, ignore_errors=True)


def _bridge(staging: Path, folder: Path, weights: list[str]) -> None:
    """Several files cannot change at once. So one rename points the config at second names of the new weights."""
    bridge = staging / "bridge"
    bridge.mkdir()
    prefix = f"{staging.name}/{bridge.name}/"
    for name in weights:
        if name == INDEX:
            index = json.loads((staging / name).read_bytes())
            index["weight_map"] = {key: prefix + file for key, file in index["weight_map"].items()}
            _write(bridge / name, index)
            continue
        try:
            os.link(staging / name, bridge / name)
        except OSError:  # a file system without hard links
            shutil.copyfile(staging / name, bridge / name)
    pointer = {"transformers_weights": prefix + (INDEX if INDEX in weights else WEIGHTS)}
    _write(bridge / CONFIG, json.loads((staging / CONFIG).read_bytes()) | pointer)
    (bridge / CONFIG).replace(folder / CONFIG)


def _write(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=2), encoding="utf-8")
    _flush(path)


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's safetensors files, with their index if they have one."""
    if "transformers_weights" in json.loads((folder / CONFIG).read_bytes()):
        raise InputError(f"the last save to {folder} was interrupted; load the checkpoint and save it again")
    names = [WEIGHTS]
    if not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file():
        names = [INDEX, *sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]
    if missing := [name for name in names if not (is_weight_file(name) and (folder / name).is_file())]:
        raise InputError(f"{folder} lacks the weights file {missing[0]}; checkpoints must be in safetensors")
    return names


def weights_digest(folder: Path) -> str:
    """Tells models apart quickly, by pieces from all over their files."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if is_weight_file(path.name)):
        with path.open("rb") as file:
            for piece in range(256):
                file.seek(path.stat().st_size * piece // 256)
                digest.update(file.read(1024))
    return digest.hexdigest()[:16]
