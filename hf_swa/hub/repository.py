"""What an upload would do to a Hub repository. Only an earlier upload of ours is ever replaced."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import RepositoryNotFoundError

from ..errors import InputError
from ..evaluation.report import PICTURES
from ..hf import adapters
from ..hf.config import KEY, STUB_FILE
from ..hf.files import CARD, CONFIG, TOKENIZER_FILES, is_licence_file, is_template_file, is_weight_file, read_json
from .source import PROCESSOR_FILES

MARK = "hf_swa_upload"  # in the config of a stock checkpoint or adapter, which has no pattern to know it by
# Left by an earlier upload, these would be loaded with the new files, or describe them wrongly.
OURS = (
    *(CONFIG, STUB_FILE, "generation_config.json", adapters.CONFIG_FILE, adapters.WEIGHTS_FILE, *TOKENIZER_FILES),
    *("pattern.json", "scores.json", "results.json", "report.html", *PICTURES, *PROCESSOR_FILES),
)
_is_any_weights = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)").fullmatch


class Changes(NamedTuple):
    repo: str
    parent: str | None  # the commit that these are changes to; None for a new repository
    replaced: list[str]
    deleted: list[str]


def changes_to(api: HfApi, repo: str, names: Collection[str], public: bool, base: str | None) -> Changes:
    """Reads the repository, and raises if the files `names` may not go there. `base` is an adapter's base model."""
    try:
        info = api.model_info(repo, timeout=30)
    except RepositoryNotFoundError:
        return Changes(repo, None, [], [])
    if info.private == public:
        raise InputError(
            f"{repo} exists and is {'private' if info.private else 'public'}, so nothing was sent; "
            f"{'leave out' if public else 'pass'} --public to upload there, or change its visibility on the Hub"
        )
    there = sorted(file.rfilename for file in info.siblings or ())
    if base and CONFIG in there:
        what = "this adapter's base model" if base.lower() == repo.lower() else "a whole model"
        raise InputError(f"{repo} holds {what}, so nothing was sent; give the adapter a repository of its own")

    def download(name: str) -> Path:
        return Path(api.hf_hub_download(repo, name, revision=info.sha))

    configs = [name for name in (CONFIG, adapters.CONFIG_FILE) if name in there]
    replaced = [name for name in there if name in names]
    has_licence = any(map(is_licence_file, names))
    stale = [
        name
        for name in there
        if name in OURS or is_weight_file(name) or is_template_file(name) or (has_licence and is_licence_file(name))
    ]
    foreign = [name for name in configs if not {KEY, MARK} & set(read_json(download(name)))]
    if CONFIG not in configs:
        foreign += filter(is_weight_file, there)
    if adapters.CONFIG_FILE not in configs and adapters.WEIGHTS_FILE in there:
        foreign.append(adapters.WEIGHTS_FILE)
    if not configs:
        foreign += [name for name in there if name in stale or name in replaced or _is_any_weights(name)]
        if CARD in foreign and _is_blank(download(CARD)):
            foreign.remove(CARD)
    if foreign:
        raise InputError(
            f"{repo} holds files that hf_swa did not upload ({', '.join(list(dict.fromkeys(foreign))[:5])}), "
            "so nothing was sent; choose a new repository, or delete them on the Hub"
        )
    return Changes(repo, info.sha, replaced, [name for name in stale if name not in names])


def _is_blank(card: Path) -> bool:
    """As the Hub's form for a new repository writes it: metadata alone."""
    try:
        return not ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).text.strip()
    except (ValueError, yaml.YAMLError):
        return False
