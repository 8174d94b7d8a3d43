"""A model named on the command line: a Hub id or a folder."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.utils import cached_file

from ..checkpoint.adapters import CONFIG_FILE
from ..config import saved_pattern
from ..errors import InputError
from ..families import family_of
from ..patching import unpatch


class Source:
    """Reads the config and the tokenizer at once, so that a wrong name or family fails early."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub id or a folder, got a {type(model).__name__}; save it first")
        self.on_hub = not Path(model).exists()
        self.path = os.fspath(model) if self.on_hub else str(Path(model).resolve())
        self.name = self.path if self.on_hub else Path(self.path).name  # what may be published
        if Path(self.path, CONFIG_FILE).exists() and not Path(self.path, "config.json").exists():
            raise InputError(f"{self.path} holds only an adapter; give the merged checkpoint")
        self.config = self._read(AutoConfig, "the model")
        family_of(self.config)
        self.pattern = saved_pattern(self.config)
        self.tokenizer = self._read(AutoTokenizer, "the tokenizer of")
        if len(self.tokenizer.encode("Is there a vocabulary?", add_special_tokens=False)) < 2:
            raise InputError(f"{self.path} has no tokenizer files; save the tokenizer there too")
        if self.tokenizer.vocab_size > self.config.vocab_size:
            raise InputError(f"the tokenizer of {self.path} has more tokens than the model's {self.config.vocab_size}")

    def _read(self, auto: Any, what: str, **options: Any) -> Any:
        try:
            return auto.from_pretrained(self.path, trust_remote_code=False, **options)
        except InputError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot load {what} {self.path}: {error}") from error

    @property
    def context(self) -> int:
        return int(self.config.max_position_embeddings)

    def fingerprint(self) -> str:
        """Changes when the model does: its Hub commit, or the size and date of its files."""
        if self.on_hub:
            return Path(cached_file(self.path, "config.json")).parent.name
        files = sorted(path for path in Path(self.path).iterdir() if path.is_file())
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()

    def load(self, device: torch.device, dtype: torch.dtype | str, in_4bit: bool = False) -> Any:
        """A fresh, unpatched copy."""
        options = {"dtype": dtype, "device_map": device}
        if in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
            )
        model, report = self._read(AutoModelForCausalLM, "the weights of", output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.path} lacks {len(missing)} weights of a causal language model, such as {missing[0]}"
            )
        for module in model.modules():  # on such CPUs bitsandbytes would repack the weights for inference alone
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return unpatch(model)
