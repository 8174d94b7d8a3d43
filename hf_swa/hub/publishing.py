"""Uploading a checkpoint's own files to the Hub, and nothing else."""

import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id

from ..console import columns
from ..errors import InputError
from ..hf.files import CARD
from ..spec.sizes import size
from .bundle import Bundle
from .manifest import MANIFEST, MESSAGE, hashes_of, manifest
from .repository import Changes, changes_to

UNREACHABLE = (httpx.TransportError, OfflineModeIsEnabled)


class Upload(NamedTuple):
    repo: str
    private: bool | None  # None after a dry run that could not reach the Hub
    files: dict[str, int]  # each name with its size
    replaced: list[str]  # those of them that the repository had
    deleted: list[str]  # the rest of an earlier upload
    left_out: dict[str, list[str]]  # for each config, the fields that are not sent
    url: str | None  # None after a dry run

    def __str__(self) -> str:
        rows = [
            [name, size(count), "replaced" if name in self.replaced else "new"] for name, count in self.files.items()
        ]
        lines = [columns([*rows, *([name, "", "deleted"] for name in self.deleted)]), ""]
        lines += [f"Left out of {name}: {', '.join(fields)}" for name, fields in self.left_out.items()]
        where = f"{self.url or self.repo} ({'private' if self.private else 'public'})"
        if self.private is None:
            where = f"{self.repo}. The Hub could not be reached, so its visibility and its files were not checked"
        return "\n".join(
            [*lines, f"Published to {where}" if self.url else f"Nothing was sent. These would go to {where}"]
        )


def publish(
    folder: str | os.PathLike[str],
    repo: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    results: str | os.PathLike[str] | None = None,
) -> Upload:
    """Upload the checkpoint or adapter in `folder` to the Hub repository `repo`, in one commit.

    Args:
        public: Without it, a new repository is private, and one that is public already is refused.
        dry_run: Only say what would be sent, replaced and deleted.
        results: The folder of an `hf-swa eval` of this checkpoint, for the card and the report.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is not a Hub repository name such as you/my-model: {error}") from error
    bundle, api = Bundle(Path(folder), results), HfApi()
    try:
        changes = _prepare(api, bundle, repo, public)
        url = None if dry_run else _commit(api, bundle.files, changes, public)
    except UNREACHABLE as error:
        if not dry_run:
            raise ConnectionError(f"cannot reach the Hub: {error}") from error
        _complete(bundle, repo, is_online=False)
        return Upload(repo, None, _sizes(bundle), [], [], bundle.left_out, None)
    except (HfHubHTTPError, LocalTokenNotFoundError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403):
            raise
        raise InputError(f"the Hub refuses access; log in with `hf auth login` ({error})") from error
    return Upload(changes.repo, not public, _sizes(bundle), changes.replaced, changes.deleted, bundle.left_out, url)


def _prepare(api: HfApi, bundle: Bundle, repo: str, public: bool) -> Changes:
    repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    hashes = _complete(bundle, repo, is_online=True)
    base = bundle.base["name"] if bundle.base and bundle.is_adapter else None
    return changes_to(api, repo, hashes, public, base)


def _complete(bundle: Bundle, repo: str, is_online: bool) -> dict[str, str]:
    """Returns the hash of each file."""
    bundle.add_licence_and_card(repo, is_online)
    hashes = hashes_of({name: data for name, data in bundle.files.items() if name != MANIFEST})
    bundle.files[MANIFEST] = manifest(hashes)
    return hashes


def _sizes(bundle: Bundle) -> dict[str, int]:
    files = sorted(bundle.files.items())
    return {name: data.stat().st_size if isinstance(data, Path) else len(data) for name, data in files}


def _commit(api: HfApi, files: dict[str, Path | bytes], changes: Changes, public: bool) -> str:
    if changes.parent is None:  # and an error if it has appeared since, as nobody has looked at what it holds
        api.create_repo(changes.repo, private=not public)
    operations = [CommitOperationAdd(name, data) for name, data in sorted(files.items())]
    try:
        commit = api.create_commit(
            changes.repo,
            [*operations, *map(CommitOperationDelete, changes.deleted)],
            commit_message=MESSAGE,
            parent_commit=changes.parent,
        )
    except ValueError as error:
        if CARD not in str(error):
            raise
        raise InputError(f"the Hub refuses the card, so nothing was sent. Correct its metadata.\n{error}") from error
    return str(commit.repo_url)
