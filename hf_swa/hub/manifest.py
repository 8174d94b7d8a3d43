"""Which files of a Hub repository hf_swa uploaded, and nobody has changed since."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo
from huggingface_hub.utils.sha import sha_fileobj

from ..errors import InputError
from ..hf.files import read_json
from ..spec import formats

MANIFEST = "hf_swa_upload.json"
MESSAGE = "Upload with hf_swa"  # the title of each of our commits


def _sha256(data: Path | bytes) -> str:
    if isinstance(data, bytes):
        return hashlib.sha256(data).hexdigest()
    with data.open("rb") as file:
        return sha_fileobj(file).hex()


def hashes_of(files: Mapping[str, Path | bytes]) -> dict[str, str]:
    return {name: _sha256(data) for name, data in sorted(files.items())}


def manifest(hashes: dict[str, str]) -> bytes:
    return (json.dumps({"format_version": formats.MANIFEST.version, "files": hashes}, indent=1) + "\n").encode()


class Contents:
    """One commit of a repository. `info` must have its files' metadata."""

    def __init__(self, api: HfApi, info: ModelInfo) -> None:
        self.api, self.info = api, info
        self.files = {file.rfilename: file for file in info.siblings or ()}

    def download(self, name: str) -> Path:
        return Path(self.api.hf_hub_download(self.info.id, name, revision=self.info.sha))

    def holds(self, name: str, sha256: str | None) -> bool:
        """The Hub knows the hash of a large file, so only a small one is downloaded."""
        if not (sha256 and name in self.files):
            return False
        return sha256 == (large.sha256 if (large := self.files[name].lfs) else _sha256(self.download(name)))

    def ours(self) -> set[str]:
        if MANIFEST not in self.files:
            return self._written_by_our_commits()
        formats.MANIFEST.check(data := read_json(self.download(MANIFEST)), {"files"})
        if not isinstance(data["files"], dict):
            raise InputError(f"{MANIFEST} in {self.info.id} is damaged; delete it on the Hub")
        return {MANIFEST, *(name for name, sha256 in data["files"].items() if self.holds(name, sha256))}

    def _written_by_our_commits(self) -> set[str]:
        def blobs(commit: str | None) -> set[tuple[str, str | None]]:
            info = self.api.model_info(self.info.id, revision=commit, files_metadata=True, timeout=30)
            return {(file.rfilename, file.blob_id) for file in info.siblings or ()}

        written = set()
        for commit, parent in itertools.pairwise(self.api.list_repo_commits(self.info.id)):  # the newest first
            if commit.title == MESSAGE:
                written |= blobs(commit.commit_id) - blobs(parent.commit_id)
        return {name for name, file in self.files.items() if (name, file.blob_id) in written}
