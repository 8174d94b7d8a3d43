"""Writing a patched checkpoint as a stock architecture that needs no plugin, where that is exact."""

import gc
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from transformers import LlamaConfig, MinistralConfig, MistralConfig

from ..errors import InputError, UnsupportedError
from ..evaluation.reading import Reader
from ..hf.architectures import as_auto
from ..hf.config import without_pattern
from ..hf.files import CONFIG, SEEN, weight_files
from ..hf.patching import patch
from ..hf.saving import staged
from ..models.inspection import find_spec
from ..models.spec import ModelSpec
from ..planning import machine
from ..spec.pattern import NO_SOFTMAX, Pattern
from .source import ModelSource

COMPARED, TOLERANCE = 32, 1e-3  # positions, and the largest difference as a share of the largest logit
# These have no window by layer, and another architecture that has one takes their weights.
STAND_INS = dict.fromkeys((LlamaConfig, MistralConfig), (MinistralConfig, "MinistralForCausalLM"))
# vLLM is tested to follow these types' windows: those with one for every layer, and those with one for some.
FOLLOWED_BY_LAYER = {"gemma2", "ministral", "qwen2", "qwen2_moe", "smollm3"}
FOLLOWED = FOLLOWED_BY_LAYER | {"mixtral", "phi3", "qwen3", "qwen3_moe"}
SAMPLE = "Tokenizers must agree: 1,234.56 naïve 東京\n\n  def f(x):\treturn x"


def export(model: str | os.PathLike[str], *, out: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """Write `model`, a patched checkpoint, to `out` as a stock one. Returns how well their logits agree."""
    source, folder = ModelSource(model, needs_tokenizer=False), Path(out)
    if source.pattern is None:
        raise InputError(f"{source.path} holds no hf_swa pattern, so it is a stock checkpoint already")
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".hf-swa") for p in folder.iterdir())):
        raise InputError(f"{folder} already holds other files; choose a new or empty folder")
    config, where = stock_config(source, source.pattern), machine.Processes(device).device
    files = Path(snapshot_download(source.path, revision=source.revision) if source.on_hub else source.path)
    names = weight_files(files) + [name for name in ("generation_config.json", SEEN) if (files / name).exists()]
    is_new, architecture = not folder.exists(), config.architectures[0]
    config.architectures = _for_engines(config)
    try:
        with staged(folder) as staging:
            for name in names:
                shutil.copyfile(files / name, staging / name)
            (staging / CONFIG).write_text(config.to_json_string(), encoding="utf-8")
            source.save_beside_weights(staging)
            return {"architecture": architecture, **_compare(source, staging, where)}
    except BaseException:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
        raise


def _for_engines(config: Any) -> list[str] | None:
    """An engine's own class may ignore the windows, as vLLM's does for some of Qwen3's layers. Given only an Auto
    class, it runs Transformers' code or stops."""
    is_mixed = len(set(getattr(config, "layer_types", None) or ())) > 1
    is_followed = config.model_type in (FOLLOWED_BY_LAYER if is_mixed else FOLLOWED)
    return config.architectures if is_followed else as_auto(config.architectures, type(config))


def stock_config(source: ModelSource, pattern: Pattern) -> Any:
    """A config under which stock Transformers gives each layer the pattern's window."""
    config, spec = without_pattern(source.config), source.spec
    kind, layers = config.model_type, spec.resolve(pattern)
    if any(rule.kv_dtype for groups in layers for rule, _ in groups):
        raise UnsupportedError(f"no stock architecture rounds its cache to {pattern.kv_dtype}; vLLM serves it as it is")
    if type(config) in STAND_INS and any(getattr(config, name, False) for name in ("attention_bias", "mlp_bias")):
        raise UnsupportedError("this model has biases and Ministral has none, so no pattern can be exported")
    # A stock model has one width of window, which the layers that have their own must share.
    width, native = pattern.window, next((window for window in spec.native_windows if window), None)
    everywhere: list[int | None] = [width if layer.attends else NO_SOFTMAX for layer in spec.layers]
    if not _with_windows(config, spec, everywhere):
        raise UnsupportedError(f"no stock architecture computes {kind} with a window, so no pattern can be exported")
    first = everywhere.index(width)
    by_layer = _with_windows(config, spec, [*everywhere[:first], None, *everywhere[first + 1 :]]) is not None
    windows = [groups[0].rule.window if groups else NO_SOFTMAX for groups in layers]
    used = set(windows) - {NO_SOFTMAX}
    reasons = {
        "it has sink tokens": any(rule.sinks for groups in layers for rule, _ in groups),
        "it mixes full and windowed heads in a layer": any(len(groups) > 1 for groups in layers),
        f"its layers have windows of {width} and of {native}": not used <= {width, None},
        f"{kind} cannot mix full and windowed layers": not by_layer and len(used) > 1,
    }
    found = [reason for reason, holds in reasons.items() if holds]
    if not found and (stock := _with_windows(config, spec, windows)):
        return stock
    heads = "--unit layer" if found and by_layer and not (native and native > width) else "--full 0"
    raise UnsupportedError(
        f"no stock architecture computes this pattern: {'; '.join(found) or 'those layers cannot be full'}. "
        "For a model that can be exported, run "
        f"`hf-swa convert MODEL --window {min(width, native or width)} --sinks 0 {heads} --out DIR`"
    )


def _with_windows(config: Any, spec: ModelSpec, windows: list[int | None]) -> Any:
    """Asks for these windows in every way that configs have. None unless inspection finds them, and no other change."""
    data, kind = json.loads(config.to_json_string(use_diff=False)), type(config)
    text = data.get("text_config") or data
    if kind in STAND_INS:
        kind, name = STAND_INS[kind]
        data |= {"model_type": kind.model_type, "architectures": [name], "layer_types": windows}
    text["sliding_window"] = next((window for window in windows if window), None)
    if text.get("layer_types"):
        text["layer_types"] = [
            own if window == NO_SOFTMAX else "sliding_attention" if window else "full_attention"
            for own, window in zip(text["layer_types"], windows, strict=False)
        ]
    if "use_sliding_window" in text:
        text["use_sliding_window"] = True
    if "max_window_layers" in text:
        text["max_window_layers"] = next((layer for layer, window in enumerate(windows) if window), len(windows))
    data.pop("_name_or_path", None)
    try:
        stock = kind.from_dict(data)
    except (ValueError, KeyError, StrictDataclassError):
        return None
    wanted = tuple(replace(layer, window=window) for layer, window in zip(spec.layers, windows, strict=True))
    return stock if (found := find_spec(stock)) and found.layers == wanted else None


def _compare(source: ModelSource, folder: Path, device: torch.device) -> dict[str, Any]:
    """The logits past the window, in float32, one model at a time."""
    assert source.pattern
    exported = ModelSource(folder, needs_tokenizer=source.tokenizer is not None)
    if source.tokenizer is not None and exported.tokenizer(SAMPLE).input_ids != source.tokenizer(SAMPLE).input_ids:
        raise UnsupportedError("the exported model would tokenize text differently, so nothing was written")
    window = source.pattern.window
    length = window + min(window, 512) + COMPARED
    ids = torch.randint(
        source.config.get_text_config().vocab_size, (length,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    expected = Reader(patch(source.load(device, torch.float32), source.pattern)).read(ids, COMPARED)
    gc.collect()
    stock = exported.load(device, torch.float32)
    difference = float((Reader(stock).read(ids, COMPARED) - expected).abs().max())
    if not difference <= TOLERANCE * float(expected.abs().max()):
        raise UnsupportedError(
            f"the stock model's logits differ by {difference:.3g} past the window, so nothing was written"
        )
    return {"tokens": length, "largest_difference": difference}
