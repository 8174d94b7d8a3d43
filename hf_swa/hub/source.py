"""A model named on the command line: a Hub id or a folder."""

import contextlib
import hashlib
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import cached_file

from ..errors import InputError
from ..hf.adapters import CONFIG_FILE
from ..hf.bars import no_bars_in_a_log
from ..hf.config import LEFT_OUT_KEY, saved_pattern
from ..hf.files import TOKENIZER_FILES, stored_weights
from ..hf.patching import unpatch
from ..models.context import context_of
from ..models.inspection import find_spec, model_spec
from ..models.parts import auto_class, is_encoder
from ..models.spec import ModelSpec
from .licence import hub_licence_files, licence_files

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Parts of a checkpoint that Transformers does not load, by a word in their weights' names.
PARTS = {"mtp": "multi-token prediction head"}


def _read(auto: Any, what: str, path: str, **options: Any) -> Any:
    try:
        with no_bars_in_a_log():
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
    return _read(AutoConfig, "the model", path, revision=revision)


class ModelSource:
    """Reads the config and the tokenizer at once, so that a wrong name fails early."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, needs_tokenizer: bool = True
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub id or a folder, got a {type(model).__name__}; save it first")
        self.on_hub = not Path(model).exists()
        self.path = os.fspath(model) if self.on_hub else str(Path(model).resolve())
        self.name = self.path if self.on_hub else Path(self.path).name  # what may be published
        self.revision = revision if self.on_hub else None
        self.config = read_config(self.path, self.revision)
        if self.on_hub:  # every later load is of this commit, wherever the branch has moved by then
            self.revision = self.folder().name
        self.left_out: list[str] = getattr(self.config, LEFT_OUT_KEY, [])
        if self.config.is_encoder_decoder or is_encoder(self.config):
            raise InputError(f"{self.name} is not a causal language model, which the commands need")
        self.context, self.pattern = context_of(self.config), saved_pattern(self.config)
        self.known_spec = find_spec(self.config)  # None for a model that can be evaluated, but not patched
        self.is_multimodal = self.config.get_text_config() is not self.config
        self.tokenizer = self._read_tokenizer()
        if needs_tokenizer and self.tokenizer is None:
            raise InputError(f"{self.path} has no tokenizer files; save the tokenizer there too")

    @property
    def spec(self) -> ModelSpec:
        """Raises an UnsupportedError that names the feature, if the model cannot be patched."""
        return self.known_spec or model_spec(self.config)

    @property
    def outruns_context(self) -> bool:
        """Whether it computes anything at all past its context, as a table of positions cannot."""
        return self.known_spec is not None and not self.known_spec.has_position_table

    def _read_tokenizer(self) -> Any:
        """None if there is none. Without its files, Transformers makes an empty one, or asks for sentencepiece."""
        # With mistral_common installed, Transformers would prefer its tokenizer, which has no chat template.
        with contextlib.suppress(OSError):  # downloads it, if there is one
            cached_file(self.path, "tokenizer.json", revision=self.revision)
        options = {"mistral_format": False} if (self.folder() / "tokenizer.json").exists() else {}
        try:
            tokenizer = _read(AutoTokenizer, "the tokenizer of", self.path, revision=self.revision, **options)
        except InputError:
            if any((self.folder() / name).exists() for name in TOKENIZER_FILES):
                raise
            return None
        if len(tokenizer.encode("Is there a vocabulary?", add_special_tokens=False)) < 2:
            return None
        if tokenizer.vocab_size > (most := self.config.get_text_config().vocab_size):
            raise InputError(f"the tokenizer of {self.path} has more tokens than the model's {most}")
        return tokenizer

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
        if self.known_spec and self.spec.has_softcap:
            options["attn_implementation"] = "eager"  # Transformers' default would leave the soft-capping out
        if in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
            )
        model, report = _read(auto_class(self.config), "the weights of", self.path, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.path} lacks {len(missing)} weights of a causal language model, such as {missing[0]}"
            )
        for module in model.modules():  # on such CPUs bitsandbytes would repack the weights for inference alone
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        model = unpatch(model) if self.pattern else model
        model.config._commit_hash = self.revision
        if left_out := self.left_out or self._find_left_out():
            setattr(model.config, LEFT_OUT_KEY, left_out)
        return model

    def _find_left_out(self) -> list[str]:
        words = set()
        for path in stored_weights(self.folder()):
            with safe_open(path, "pt") as file:
                words |= {word for key in file.keys() for word in key.split(".")}  # noqa: SIM118
        self.left_out = [part for word, part in PARTS.items() if word in words]
        if self.left_out:
            parts = " and ".join(self.left_out)
            warnings.warn(f"a checkpoint made from {self.name} lacks its {parts}, which is not loaded", stacklevel=1)
        return self.left_out

    def save_beside_weights(self, folder: Path) -> None:
        """The tokenizer, the licence, and what prepares a multimodal model's images and sound."""
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        found = licence_files(self.folder())
        for name in PROCESSOR_FILES if self.is_multimodal else ():
            if path := cached_file(
                self.path,
                name,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            ):
                found[name] = Path(path)
        with contextlib.suppress(Exception):  # without a network; `publish` then fetches them
            found |= hub_licence_files(self.path, self.revision, found) if self.on_hub else {}
        for name, path in found.items():
            shutil.copyfile(path, folder / name)
