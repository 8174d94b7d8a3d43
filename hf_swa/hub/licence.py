"""The base model's licence, which goes with every checkpoint made from it."""

import contextlib
from collections.abc import Container
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, hf_hub_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from ..hf.files import is_licence_file


def licence_files(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.iterdir()) if is_licence_file(path.name) and path.is_file()}


def hub_licence_files(repo: str, revision: str | None, at_hand: Container[str]) -> dict[str, Path]:
    """Downloads those that are not at hand. A repository that is gone has none."""
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=10)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return {}
    names = [file.rfilename for file in info.siblings or () if is_licence_file(file.rfilename)]
    return {name: Path(hf_hub_download(repo, name, revision=info.sha)) for name in names if name not in at_hand}


def licence_of(model: str | None) -> dict[str, Any] | None:
    """The licence fields of a Hub model's or a folder's card, if it can be had."""
    with contextlib.suppress(Exception):  # no card, no network, or a card that does not parse
        path = Path(model, "README.md") if model and Path(model).exists() else hf_hub_download(model or "", "README.md")
        data = ModelCard(Path(path).read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
        found = {key: data[key] for key in ("license", "license_name", "license_link") if data.get(key)}
        if model and not str(found.get("license_link", "http")).startswith("http"):  # a file beside that card
            link = found.pop("license_link")
            if not Path(model).exists():
                found["license_link"] = f"https://huggingface.co/{model}/blob/main/{link}"
            elif is_licence_file(link):
                found["license_link"] = link
        return found or None
    return None
