"""A model named on the command line: a Hub id or a folder."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import cached_file

from ..checkpoint.adapters import CONFIG_FILE
from ..config import saved_pattern
from ..errors import InputError
from ..families import FAMILIES, attention_softcap, context_of, is_encoder
from ..patching import unpatch


def _read(auto: Any, what: str, path: str, **options: Any) -> Any:
    try:
        return auto.from_pretrained(path, trust_remote_code=False, **options)
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load {what} {path}: {error}") from error


def read_config(path: str, revision: str | None = None) -> Any:
    if Path(path, CONFIG_FILE).exists() and not Path(path, "config.json").exists():
        raise InputError(f"{path} holds only an adapter; give the merged checkpoint")
    if path.startswith(("/", ".")) and not Path(path).exists():
        raise InputError(f"there is no folder {path}")
    config = _read(AutoConfig, "the model", path, revision=revision)
    text, causal = config.get_text_config(), MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # Of some checkpoints that also read images, AutoModelForCausalLM loads the text model alone.
    return text if text.model_type in FAMILIES and getattr(causal, "config_class", None) is type(text) else config


class Source:
    """Reads the config and the tokenizer at once, so that a wrong name fails early."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub id or a folder, got a {type(model).__name__}; save it first")
        self.on_hub = not Path(model).exists()
        self.path = os.fspath(model) if self.on_hub else str(Path(model).resolve())
        self.name = self.path if self.on_hub else Path(self.path).name  # what may be published
        self.revision = revision if self.on_hub else None
        self.config = read_config(self.path, self.revision)
        if self.config.is_encoder_decoder or is_encoder(self.config):
            raise InputError(f"{self.name} is not a causal language model, which the commands need")
        self.context, self.pattern = context_of(self.config), saved_pattern(self.config)
        self.tokenizer = _read(AutoTokenizer, "the tokenizer of", self.path, revision=self.revision)
        if len(self.tokenizer.encode("Is there a vocabulary?", add_special_tokens=False)) < 2:
            raise InputError(f"{self.path} has no tokenizer files; save the tokenizer there too")
        if self.tokenizer.vocab_size > (most := self.config.get_text_config().vocab_size):
            raise InputError(f"the tokenizer of {self.path} has more tokens than the model's {most}")

    def folder(self) -> Path:
        """For a Hub model, in the download cache."""
        return (
            Path(cached_file(self.path, "config.json", revision=self.revision)).parent
            if self.on_hub
            else Path(self.path)
        )

    def fingerprint(self) -> str:
        """Changes when the model does: its Hub commit, or the size and date of its files."""
        if self.on_hub:
            return self.folder().name
        files = sorted(path for path in Path(self.path).iterdir() if path.is_file())
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()

    def load(self, device: torch.device, dtype: torch.dtype | str, in_4bit: bool = False) -> Any:
        """A fresh, unpatched copy."""
        options = {"dtype": dtype, "device_map": device, "revision": self.revision}
        if attention_softcap(self.config):
            options["attn_implementation"] = "eager"  # Transformers' default would leave the soft-capping out
        if in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
            )
        model, report = _read(AutoModelForCausalLM, "the weights of", self.path, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.path} lacks {len(missing)} weights of a causal language model, such as {missing[0]}"
            )
        for module in model.modules():  # on such CPUs bitsandbytes would repack the weights for inference alone
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return unpatch(model) if self.pattern else model
