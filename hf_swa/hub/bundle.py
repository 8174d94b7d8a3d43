"""The files of an upload. Weights, vocabularies, templates and licences go as they are; the rest is new."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import AutoConfig

from ..errors import InputError
from ..evaluation.report import report_files
from ..evaluation.results import Results, read_results
from ..hf import adapters
from ..hf.config import AUTO_MAP, BASE_KEY, KEY, LEFT_OUT_KEY, STUB, STUB_FILE, saved_pattern
from ..hf.files import CARD, CONFIG, TEMPLATES, TOKENIZER_FILES, read_json, weight_files, weights_digest
from ..spec.budget import Scores
from ..spec.pattern import Pattern
from .card import PLACEHOLDER, model_card, read_card
from .licence import hub_licence_files, licence_files, licence_of
from .safe_configs import FIELDS, left_out, safe_config
from .safe_results import safe_results

NOT_ON_HUB = "this adapter's base model is not on the Hub; publish the merged checkpoint instead"


def _as_json(data: Any, indent: int = 2) -> bytes:
    return (json.dumps(data, indent=indent) + "\n").encode()


class Bundle:
    """Making it reads only the folder. `add_licence_and_card` may ask the Hub about the base model."""

    def __init__(self, folder: Path, evaluated: str | os.PathLike[str] | None) -> None:
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}")
        self.folder, self.is_adapter = folder, not (folder / CONFIG).is_file()
        self.left_out: dict[str, list[str]] = {}  # for each config, the fields that are not sent
        self.pattern: Pattern | None
        self.model_type: str | None = None
        weights = self._read_adapter() if self.is_adapter else self._read_checkpoint()
        templates = [f"{TEMPLATES}/{path.name}" for path in (folder / TEMPLATES).glob("*.jinja")]
        names = [name for name in (*weights, *TOKENIZER_FILES, *templates) if (folder / name).is_file()]
        self.files: dict[str, Path | bytes] = {**{name: folder / name for name in names}, **licence_files(folder)}
        self._add_configs()
        self.results = self._add_results(evaluated)
        self.own_card = None if evaluated and self.pattern else read_card(folder / CARD)

    def _read_checkpoint(self) -> list[str]:
        weights = weight_files(self.folder)
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the config in {self.folder}: {error}") from error
        self.pattern, self.head = saved_pattern(config), (config.architectures or [""])[0]
        self.model_type = config.model_type
        self.base, self.lacks = getattr(config, BASE_KEY, None), getattr(config, LEFT_OUT_KEY, [])
        return weights

    def _read_adapter(self) -> list[str]:
        if not all((self.folder / name).is_file() for name in (adapters.CONFIG_FILE, adapters.WEIGHTS_FILE)):
            raise InputError(f"{self.folder} holds no checkpoint: it has no {CONFIG}, and no adapter in safetensors")
        data = read_json(self.folder / adapters.CONFIG_FILE)
        self.pattern, self.head = adapters.from_saved(data)[:2] if KEY in data else (None, "")
        self.base, self.lacks = (
            {"name": data.get("base_model_name_or_path") or "", "revision": data.get("revision")},
            [],
        )
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.base["name"]) or Path(self.base["name"]).exists():
            raise InputError(NOT_ON_HUB)
        return [adapters.WEIGHTS_FILE]

    def _add_configs(self) -> None:
        other = CONFIG if self.is_adapter else adapters.CONFIG_FILE
        for name in FIELDS:
            if name == other or not (self.folder / name).is_file():
                continue
            data = read_json(self.folder / name)
            safe = safe_config(name, data)
            if fields := left_out(data, safe):
                self.left_out[name] = fields
            if name == CONFIG and self.pattern:
                safe["auto_map"], self.files[STUB_FILE] = AUTO_MAP, STUB.encode()
            self.files[name] = self.folder / name if safe == data else _as_json(safe)

    def _add_results(self, evaluated: str | os.PathLike[str] | None) -> Results | None:
        if self.pattern and (self.folder / "pattern.json").is_file():
            self.files["pattern.json"] = _as_json(self.pattern.to_dict(), 1)
        if (self.folder / "scores.json").is_file():
            self.files["scores.json"] = _as_json(Scores.from_dict(read_json(self.folder / "scores.json")).to_dict(), 1)
        if not (evaluated or (self.folder / "results.json").is_file()):
            return None
        results = read_results(evaluated or self.folder)
        digest = results["after"] and not self.is_adapter and results["after"]["weights"]
        measured = results["pattern"] and Pattern.from_dict(results["pattern"])
        if measured != self.pattern or (digest and digest != weights_digest(self.folder)):
            raise InputError(
                f"the results in {evaluated or self.folder} are of another pattern or other weights than this "
                "checkpoint's; run `hf-swa eval` on it, and give that folder as --results"
            )
        results = safe_results(results)
        self.files |= report_files(results) | {"results.json": _as_json(results, 1)}
        return results

    def add_licence_and_card(self, repo: str, is_online: bool) -> None:
        name, revision = (self.base["name"], self.base["revision"]) if self.base else (None, None)
        if name and is_online and not (revision or HfApi().repo_exists(name)):
            if self.is_adapter:
                raise InputError(NOT_ON_HUB)
            name = None
        if name and is_online:
            self.files |= hub_licence_files(name, revision, self.files)
        card = self.own_card
        if card is None and self.pattern:
            about = {"name": name, "on_hub": bool(name), "license": licence_of(name or str(self.folder))}
            card = model_card(
                self.pattern, about, self.results, self.head, self.is_adapter, self.lacks, self.model_type
            )
        if card is not None:
            self.files[CARD] = card.replace(PLACEHOLDER, repo).encode()
