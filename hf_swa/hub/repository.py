"""What an upload would do to a Hub repository. Only an earlier upload of ours is ever replaced."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import RepositoryNotFoundError

from ..errors import InputError
from ..evaluation.report import PICTURES
from ..hf import adapters
from ..hf.config import STUB_FILE
from ..hf.files import CARD, CONFIG, TOKENIZER_FILES, is_template_file, is_weight_file
from .manifest import MANIFEST, Contents
from .safe_configs import FIELDS

# Left in the repository, these would be loaded with the new files, or describe them wrongly.
IN_THE_WAY = (
    *(*FIELDS, STUB_FILE, adapters.WEIGHTS_FILE, *TOKENIZER_FILES),
    *("pattern.json", "scores.json", "results.json", "report.html", *PICTURES),
)
_is_any_weights = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)").fullmatch


class Changes(NamedTuple):
    repo: str
    parent: str | None  # the commit that these are changes to; None for a new repository
    replaced: list[str]
    deleted: list[str]


def changes_to(api: HfApi, repo: str, hashes: Mapping[str, str], public: bool, base: str | None) -> Changes:
    """Reads the repository, and raises if files of these hashes may not go there. `base` is an adapter's base."""
    try:
        info = api.model_info(repo, files_metadata=True, timeout=30)
    except RepositoryNotFoundError:
        return Changes(repo, None, [], [])
    if info.private == public:
        raise InputError(
            f"{repo} exists and is {'private' if info.private else 'public'}, so nothing was sent; "
            f"{'leave out' if public else 'pass'} --public to upload there, or change its visibility on the Hub"
        )
    there = Contents(api, info)
    if base and CONFIG in there.files:
        what = "this adapter's base model" if base.lower() == repo.lower() else "a whole model"
        raise InputError(f"{repo} holds {what}, so nothing was sent; give the adapter a repository of its own")
    ours = there.ours()

    def is_in_the_way(name: str) -> bool:
        if name in IN_THE_WAY or is_weight_file(name) or is_template_file(name):
            return not (ours and there.holds(name, hashes.get(name)))
        if name in hashes:
            return not (there.holds(name, hashes[name]) or (name == CARD and _is_blank(there.download(CARD))))
        return not ours and bool(_is_any_weights(name))

    if foreign := sorted(filter(is_in_the_way, there.files.keys() - ours), key=lambda name: (name not in FIELDS, name)):
        raise InputError(
            f"{repo} holds files that hf_swa did not upload ({', '.join(foreign[:5])}), or that were changed there, so "
            "nothing was sent; choose a new repository, or delete them there. To keep a card, copy it to the folder"
        )
    sent = {*hashes, MANIFEST}
    return Changes(repo, info.sha, sorted(sent & there.files.keys()), sorted(ours - sent))


def _is_blank(card: Path) -> bool:
    """As the Hub's form for a new repository writes it: metadata alone."""
    try:
        return not ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).text.strip()
    except (ValueError, yaml.YAMLError):
        return False
