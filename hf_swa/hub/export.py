"""Writing a patched checkpoint as a stock architecture that needs no plugin, where that is exact."""

import gc
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import CONFIG_MAPPING

from ..errors import InputError, UnsupportedError
from ..evaluation.reading import Reader
from ..hf.config import without_pattern
from ..hf.files import CONFIG, weight_files
from ..hf.patching import patch
from ..hf.saving import staged
from ..models.families import family_of, kv_heads, native_windows
from ..planning import machine
from ..spec.pattern import Pattern
from .source import ModelSource

COMPARED, TOLERANCE = 32, 1e-3  # positions, and the largest difference as a share of the largest logit
SAMPLE = "Tokenizers must agree: 1,234.56 naïve 東京\n\n  def f(x):\treturn x"


def export(model: str | os.PathLike[str], *, out: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """Write `model`, a patched checkpoint, to `out` as a stock one. Returns how well their logits agree."""
    source, folder = ModelSource(model, needs_tokenizer=False), Path(out)
    if source.pattern is None:
        raise InputError(f"{source.path} holds no hf_swa pattern, so it is a stock checkpoint already")
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".hf-swa") for p in folder.iterdir())):
        raise InputError(f"{folder} already holds other files; choose a new or empty folder")
    config, where = stock_config(source.config, source.pattern), machine.Processes(device).device
    files = Path(snapshot_download(source.path, revision=source.revision) if source.on_hub else source.path)
    names = weight_files(files) + [name for name in ("generation_config.json",) if (files / name).exists()]
    is_new = not folder.exists()
    try:
        with staged(folder) as staging:
            for name in names:
                shutil.copyfile(files / name, staging / name)
            (staging / CONFIG).write_text(config.to_json_string(), encoding="utf-8")
            if source.tokenizer is not None:
                source.tokenizer.save_pretrained(staging)
            source.save_licence(staging)
            return {"architecture": config.architectures[0], **_compare(source, staging, where)}
    except BaseException:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
        raise


def stock_config(patched: Any, pattern: Pattern) -> Any:
    """A config under which stock Transformers gives each layer the pattern's window."""
    config = without_pattern(patched)
    kind, family = config.model_type, family_of(config)
    target = "ministral" if kind in ("llama", "mistral") else kind
    if (target == kind and not family.native_window) or kind == "gemma3_text":  # whose rotary follows the layer's type
        raise UnsupportedError(f"no stock architecture computes {kind} with a window, so no pattern can be exported")
    if kind == "llama" and (config.attention_bias or config.mlp_bias):
        raise UnsupportedError("this Llama has biases and Ministral has none, so no pattern can be exported")
    own, by_layer = native_windows(config), family.layer_types or target != kind
    heads = "--unit layer" if by_layer else "--full 0"
    layers = pattern.resolve(own, kv_heads(config))
    windows = [groups[0].rule.window for groups in layers]
    # A stock model has one width of window, which the layers that have their own must share.
    native = next((window for window in own if window), None)
    width = pattern.window
    reasons = {
        "it has sink tokens": any(rule.sinks for groups in layers for rule, _ in groups),
        "it mixes full and windowed heads in a layer": any(len(groups) > 1 for groups in layers),
        f"its layers have windows of {pattern.window} and of {native}": not set(windows) <= {width, None},
        f"{kind} cannot mix full and windowed layers": not by_layer and len(set(windows)) > 1,
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        heads, width = "--full 0" if native and native > width else heads, min(width, native or width)
        raise UnsupportedError(
            f"no stock architecture computes this pattern: {'; '.join(found)}. For a model that can be exported, run "
            f"`hf-swa convert MODEL --window {width} --sinks 0 {heads} --out DIR`"
        )
    data = json.loads(config.to_json_string(use_diff=False)) | {"model_type": target, "sliding_window": width}
    if by_layer:
        data["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
    if "use_sliding_window" in data:
        data["use_sliding_window"] = True
    if "max_window_layers" in data:
        data["max_window_layers"] = next((layer for layer, window in enumerate(windows) if window), len(windows))
    if target != kind:
        data |= {"architectures": ["MinistralForCausalLM"], "head_dim": config.head_dim}
    data.pop("_name_or_path", None)
    return CONFIG_MAPPING[target].from_dict(data)


def _compare(source: ModelSource, folder: Path, device: torch.device) -> dict[str, Any]:
    """The logits past the window, in float32, one model at a time."""
    assert source.pattern
    exported = ModelSource(folder, needs_tokenizer=source.tokenizer is not None)
    if source.tokenizer is not None and exported.tokenizer(SAMPLE).input_ids != source.tokenizer(SAMPLE).input_ids:
        raise UnsupportedError("the exported model would tokenize text differently, so nothing was written")
    window = source.pattern.window
    length = window + min(window, 512) + COMPARED
    ids = torch.randint(source.config.vocab_size, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    expected = Reader(patch(source.load(device, torch.float32), source.pattern)).read(ids, COMPARED)
    gc.collect()
    stock = exported.load(device, torch.float32)
    difference = float((Reader(stock).read(ids, COMPARED) - expected).abs().max())
    if not difference <= TOLERANCE * float(expected.abs().max()):
        raise UnsupportedError(
            f"the stock model's logits differ by {difference:.3g} past the window, so nothing was written"
        )
    return {"tokens": length, "largest_difference": difference}
