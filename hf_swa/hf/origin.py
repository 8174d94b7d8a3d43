"""Where a model's weights came from, so that an adapter is never put on others.

Transformers keeps only the name that a model was loaded by. So `patch` takes samples of the weights, and a save
looks for the Hub commit that holds them.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants

from ..errors import InputError
from . import fingerprint
from .files import CONFIG, SEEN, is_weight_file, read_json

COMMITS = 20  # how far back a repository's history is searched
LARGEST_CONFIG = 2**22
Origin = dict[str, Any]


def origin_of(model: Any) -> Origin | None:
    """None for a model that was not loaded. Only a local one has a "folder"."""
    if not (name := str(model.config.name_or_path)):
        return None
    is_local = name.count("/") > 1 or Path(name).exists()
    return {
        "name": name,
        "folder": str(Path(name).absolute()) if is_local else None,
        "revision": None if is_local else getattr(model.config, "_commit_hash", None),
        "samples": fingerprint.sample(model),
        "settings": fingerprint.settings(vars(model.config)),
        "seen": Path(name, SEEN).read_bytes() if Path(name, SEEN).is_file() else None,
    }


def commit_of(origin: Origin) -> str | None:
    if not (origin["folder"] or origin["revision"] or origin.get("was_sought")):
        origin |= {"revision": find_commit(origin["name"], origin), "was_sought": True}
    return origin["revision"]


def record_of(origin: Origin) -> dict[str, Any]:
    """What an adapter stores about its base. A folder has no commit, so all that it holds is digested, once."""
    if "record" not in origin:
        record = {"samples": origin["samples"], "settings": origin["settings"], "digest": None}
        if origin["folder"] and (config := Path(origin["folder"], CONFIG)).is_file():
            record |= {"settings": fingerprint.settings(read_json(config)), "digest": fingerprint.digest(config.parent)}
        origin["record"] = record
    return dict(origin["record"])


def check_base(name: str, folder: Path, record: dict[str, Any]) -> None:
    """Refuse a base model, whose files are in `folder`, that is not the recorded one."""
    changed = []
    if record["digest"]:
        changed += fingerprint.differing(record["settings"], fingerprint.settings(read_json(folder / CONFIG)))
    if fingerprint.holds(fingerprint.in_folder(folder), record["samples"]) is False or (
        record["digest"] and record["digest"] != fingerprint.digest(folder)
    ):
        changed = ["weights"]
    if changed:
        raise InputError(
            f"the base model {name} has changed in its {', '.join(changed)} since this adapter was made for it. "
            "In adapter_config.json, name the right one with base_model_name_or_path and revision; "
            'or, to use this one all the same, set "base" under "hf_swa" to null'
        )


class _Commit(NamedTuple):
    id: str
    config: Callable[[], dict[str, Any]]
    weights: Callable[[], fingerprint.Stored]


def find_commit(
    name: str,
    record: dict[str, Any],
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> str | None:
    """The commit that has the record's weights: one that has its settings too, or else the first."""
    others = []

    def has_weights(commit: _Commit) -> bool:
        return bool(fingerprint.holds(commit.weights(), record["samples"]))

    for commits in (_cached(name, cache_dir), () if local_files_only else _published(name, token)):
        with contextlib.suppress(Exception):  # no network, no access, or damaged files: a save must not fail for it
            for commit in commits:
                if fingerprint.differing(record["settings"], fingerprint.settings(commit.config())):
                    others.append(commit)
                elif has_weights(commit):
                    return commit.id
    with contextlib.suppress(Exception):
        return next((commit.id for commit in others if has_weights(commit)), None)
    return None


def _cached(name: str, cache_dir: str | os.PathLike[str] | None) -> Iterator[_Commit]:
    repo = Path(cache_dir or constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    main = (repo / "refs/main").read_text() if (repo / "refs/main").exists() else None
    for config in sorted(repo.glob(f"snapshots/*/{CONFIG}"), key=lambda path: path.parent.name != main):
        weights = functools.partial(fingerprint.in_folder, config.parent)
        yield _Commit(config.parent.name, functools.partial(read_json, config), weights)


def _published(name: str, token: str | bool | None) -> Iterator[_Commit]:
    api = HfApi(token=token)

    def at(revision: str | None) -> Iterator[_Commit]:
        info = api.model_info(name, revision=revision, timeout=fingerprint.TIMEOUT)
        commit, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
        names = [file for file in files if is_weight_file(file) and file.endswith(".safetensors")]
        if CONFIG in files:
            yield _Commit(
                commit,
                lambda: json.loads(fingerprint.read_range(name, commit, CONFIG, token, 0, LARGEST_CONFIG)),
                lambda: fingerprint.on_hub(name, commit, names, token),
            )

    yield from at(None)
    for earlier in api.list_repo_commits(name)[1:COMMITS]:
        yield from at(earlier.commit_id)
