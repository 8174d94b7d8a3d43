"""The names of a checkpoint's files, and which of them hold its weights."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODEL_TYPE = "needs_import_hf_swa"  # in a patched checkpoint's config
CARD, TEMPLATES = "README.md", "additional_chat_templates"
LEGACY_TEMPLATE = "chat_template.json"  # a processor prefers it to chat_template.jinja
SEEN = "seen.json"  # hashes of the text that the weights have learnt from
POINTER = "transformers_weights"  # a config key that names the weights file, or their index
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
)
is_weight_file = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json").fullmatch
is_template_file = re.compile(rf"{TEMPLATES}/[^/]+\.jinja").fullmatch
_TERMS = r"(LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|EULA|USE[ _-]POLICY|TERMS[ _-]OF[ _-](USE|SERVICE))"
_OF_WHAT = (
    r"(model|weights|code|acceptable|prohibited|third|party|community|research|agreement|v?\d+"
    r"|(apache|mit|bsd|[al]?gpl|cc|by|nc|sa|(open)?rail|llama|gemma|qwen|mistral|deepseek|falcon|nvidia|phi)\d*)"
)
DOCUMENT = r"(?i:\.(txt|md|rst|pdf|html))?"
# In capitals the word may have any others beside it. Otherwise only those above: license_plates.txt is someone's data.
is_licence_file = re.compile(
    rf"(?!(?i:.*(key|token(?!iz)|secret)))(([^\W_]+[ _.-])*{_TERMS}([ _-][^\W_]+|\.[A-Z\d]+)*"
    rf"|(?i:({_OF_WHAT}[ _.-])*{_TERMS}([ _.-]{_OF_WHAT})*)){DOCUMENT}"
).fullmatch


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return data


def _weight_names(folder: Path) -> list[str]:
    """As Transformers finds them, with the index first if there is one."""
    name = read_json(folder / CONFIG).get(POINTER) or (WEIGHTS if (folder / WEIGHTS).is_file() else INDEX)
    if not name.endswith(".json"):
        return [name]
    return [name, *sorted(set(read_json(folder / name)["weight_map"].values()))] if (folder / name).is_file() else []


def stored_weights(folder: Path) -> list[Path]:
    """The safetensors files that loading would read, of those that are there."""
    paths = (folder / name for name in _weight_names(folder))
    return [path for path in paths if path.suffix == ".safetensors" and path.is_file()]


def weight_files(folder: Path) -> list[str]:
    """The names of a whole checkpoint's safetensors files, with their index if they have one."""
    if POINTER in read_json(folder / CONFIG):
        raise InputError(f"the last save to {folder} was interrupted; load the checkpoint and save it again")
    names = _weight_names(folder) or [WEIGHTS]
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
