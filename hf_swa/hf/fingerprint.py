"""Recognising a model's weights: in memory, in a folder, or in a Hub commit that has not been downloaded."""

import functools
import hashlib
import json
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from safetensors.torch import load_file
from torch import Tensor

from .files import CONFIG, read_json, stored_weights

VALUES, LAYERS = 1024, 6  # a sample has the first values of each kind of weight, in this many layers
TIMEOUT = 10
STAMPS = ("transformers_version", "_name_or_path")
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
Stored = Mapping[str, Callable[[], Tensor]]  # for each unquantized weight, a way to read at least its first values
_has_no_effect = re.compile(r"use_cache|initializer_range|.*(token_id|drop).*").fullmatch


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _first(weight: Tensor) -> Tensor:
    return weight.detach().reshape(-1)[:VALUES].cpu()


def sample(model: Any) -> dict[str, int]:
    """Checksums from the weights that are still as they were loaded, and are here to be read."""
    starts = [getattr(config, "init_lora_weights", True) for config in vars(model).get("peft_config", {}).values()]
    is_changed = not set(starts) <= {True, False, "gaussian"}  # PiSSA and its kin take the adapter out of the weights
    is_changed |= any(vars(module).get("merged_adapters") for module in model.modules())
    kinds = defaultdict(list)
    for name, weight in model.base_model.named_parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.dtype in FLOATS.values()
        is_adapted = ".base_layer." in name and is_changed or bool(starts) and weight.requires_grad
        if is_plain and weight.numel() and not (weight.is_meta or is_adapted) and name.endswith(".weight"):
            kinds[re.sub(r"\d+", "", name)].append((name.replace(".base_layer.", "."), weight))
    chosen = (each[(len(each) - 1) * step // (LAYERS - 1)] for each in kinds.values() for step in range(LAYERS))
    return {name: _checksum(_first(weight).float()) for name, weight in dict(chosen).items()}


def holds(stored: Stored, samples: Mapping[str, int]) -> bool | None:
    """Whether loading these weights, in some dtype, gives the samples. None if no name is in both."""
    found = None
    for name, expected in samples.items():
        if candidates := [_first(read()) for key, read in stored.items() if f".{key}".endswith(f".{name}")]:
            if all(_checksum(each.to(dtype).float()) != expected for each in candidates for dtype in FLOATS.values()):
                return False
            found = True
    return found


def settings(config: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a config that bear on the logits, wherever a Transformers release keeps the rotary ones."""
    flat = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    return {key: value for key, value in flat.items() if isinstance(value, int | float) and not _has_no_effect(key)}


def differing(first: Mapping[str, float], second: Mapping[str, float]) -> list[str]:
    return [key for key, value in first.items() if second.get(key, value) != value]


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Mapped, so only what is used is read."""
    tensors: dict[str, Tensor] = {}
    if paths := stored_weights(folder):
        for path in paths:
            tensors |= load_file(path)
        return tensors
    for path in sorted(folder.glob("pytorch_model*.bin")):
        tensors |= torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return tensors


def in_folder(folder: Path) -> Stored:
    return {name: tensor.detach for name, tensor in _tensors(folder).items() if tensor.dtype in FLOATS.values()}


def digest(folder: Path) -> str:
    """Of every value of every weight, however they are divided among files."""
    tensors = dict(sorted(_tensors(folder).items()))
    with ThreadPoolExecutor(4) as pool:
        sums = dict(zip(tensors, pool.map(_checksum, tensors.values()), strict=True))
    return hashlib.sha256(json.dumps(sums).encode()).hexdigest()[:32]


def content(folder: Path) -> dict[str, str]:
    """Digests of what a model in a folder computes with. Copying, touching or resharding it changes neither."""
    fields = read_json(folder / CONFIG).items()
    config = {key: value for key, value in fields if not (_has_no_effect(key) or key in STAMPS)}
    return {
        "weights": digest(folder),
        "config": hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest(),
    }


def on_hub(repo: str, commit: str, names: list[str], token: str | bool | None) -> Stored:
    """Reads the headers of these safetensors files now, and a weight's first values when asked."""
    stored = {}
    for name in names:
        read = functools.partial(read_range, repo, commit, name, token)
        size = int.from_bytes(read(0, 8), "little")
        for key, entry in json.loads(read(8, size)).items():
            if dtype := FLOATS.get(entry.get("dtype")):
                start, end = entry["data_offsets"]
                span = 8 + size + start, min(end - start, VALUES * dtype.itemsize)
                stored[key] = functools.partial(_read_values, read, span, dtype)
    return stored


def _read_values(read: Callable[[int, int], bytes], span: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(read(*span)), dtype=dtype)


def read_range(repo: str, commit: str, name: str, token: str | bool | None, start: int, count: int) -> bytes:
    headers = build_hf_headers(token=token) | {"Range": f"bytes={start}-{start + count - 1}"}
    url, data = hf_hub_url(repo, name, revision=commit), b""
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else start  # a mirror may ignore the range
        for chunk in response.iter_bytes():
            data, skip = data + chunk[skip:], max(skip - len(chunk), 0)
            if len(data) >= count:
                break
    return data[:count]
