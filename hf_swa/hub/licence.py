"""The base model's licence, which goes with every checkpoint made from it."""

import contextlib
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, hf_hub_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from ..hf.files import CARD, DOCUMENT, is_licence_file


def _fields(model: str, revision: str | None = None) -> dict[str, Any]:
    """The licence fields of a Hub model's or a folder's card, if it can be had."""
    with contextlib.suppress(Exception):  # no card, no network, or a card that does not parse
        path = Path(model, CARD) if Path(model).exists() else Path(hf_hub_download(model, CARD, revision=revision))
        data = ModelCard(path.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
        return {key: data[key] for key in ("license", "license_name", "license_link") if data.get(key)}
    return {}


def _among(names: list[str], fields: dict[str, Any]) -> list[str]:
    """Those that are named like a licence, and the document that the card links to as one."""
    link = str(fields.get("license_link", "")).removeprefix("./")
    is_document = link != CARD and re.fullmatch(rf"\w[\w -]*(\.\d+)*{DOCUMENT}", link)
    return [name for name in names if is_licence_file(name) or (is_document and name == link)]


def licence_files(folder: Path) -> dict[str, Path]:
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    return {name: folder / name for name in _among(names, _fields(str(folder)))}


def hub_licence_files(repo: str, revision: str | None, at_hand: Container[str]) -> dict[str, Path]:
    """Downloads those that are not at hand. A repository that is gone has none."""
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=10)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return {}
    names = _among([file.rfilename for file in info.siblings or ()], _fields(repo, info.sha))
    return {name: Path(hf_hub_download(repo, name, revision=info.sha)) for name in names if name not in at_hand}


def licence_of(model: str | None) -> dict[str, Any] | None:
    """The licence fields for the card of a checkpoint made from this Hub model or folder."""
    found = _fields(model) if model else {}
    if model and not str(found.get("license_link", "http")).startswith("http"):  # a file beside that card
        link = str(found.pop("license_link")).removeprefix("./")
        if not Path(model).exists():
            found["license_link"] = f"https://huggingface.co/{model}/blob/main/{link}"
        elif link in licence_files(Path(model)):
            found["license_link"] = link
    return found or None
