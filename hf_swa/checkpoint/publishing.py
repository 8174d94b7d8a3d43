"""Uploading a checkpoint's own files to the Hub, and nothing else."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig

from ..config import AUTO_MAP, BASE_KEY, KEY, STUB, STUB_FILE, saved_pattern
from ..errors import InputError
from ..evaluation.report import PICTURES, report_files
from ..evaluation.results import read_results
from . import adapters
from .card import PLACEHOLDER, licence_of, model_card
from .files import CONFIG, is_weight_file, weight_files, weights_digest
from .scrubbing import scrub

# Vocabularies and templates go as they are. In the other text files, local paths and tokens are looked for.
AS_THEY_ARE = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
    *PICTURES,
)
MEASUREMENTS = ("pattern.json", "scores.json", "report.html", "results.json")
SCRUBBED = (CONFIG, "generation_config.json", "tokenizer_config.json", "README.md", *MEASUREMENTS)
# What an earlier upload may have left, that would be loaded in place of the new files or describe them wrongly.
REPLACED = (CONFIG, STUB_FILE, adapters.CONFIG_FILE, adapters.WEIGHTS_FILE, *PICTURES, *MEASUREMENTS)


class Upload(NamedTuple):
    repo: str
    private: bool
    files: dict[str, int]  # each name with its size
    cleaned: list[str]  # files whose uploaded copy has had a local path or a token removed
    url: str | None  # None after a dry run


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
        dry_run: Only say what would be sent.
        results: The folder of an `hf-swa eval` of this checkpoint, for the card and the report.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is not a Hub repository name such as you/my-model: {error}") from error
    files, cleaned = _gather(Path(folder), results), []
    for name in {*SCRUBBED, adapters.CONFIG_FILE} & set(files):
        text = _text(files[name], name)
        try:
            scrubbed = scrub(name, text)
        except ValueError as error:
            raise InputError(f"{name} is not valid JSON: {error}") from error
        cleaned += [name] * (scrubbed != text)
        files[name] = (scrubbed.replace(PLACEHOLDER, repo) if name == "README.md" else scrubbed).encode()
    sizes = {name: data.stat().st_size if isinstance(data, Path) else len(data) for name, data in sorted(files.items())}
    return Upload(repo, not public, sizes, sorted(cleaned), None if dry_run else _upload(files, repo, public))


def _text(data: Path | bytes, name: str) -> str:
    try:
        return (data.read_bytes() if isinstance(data, Path) else data).decode("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8 ({error})") from error


def _gather(folder: Path, evaluated: str | os.PathLike[str] | None) -> dict[str, Path | bytes]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    files: dict[str, Path | bytes] = {
        name: folder / name for name in (*AS_THEY_ARE, *SCRUBBED) if (folder / name).is_file()
    }
    if CONFIG in files:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        pattern, base, names = saved_pattern(config), getattr(config, BASE_KEY, None), weight_files(folder)
        if pattern:
            files[STUB_FILE], data = STUB.encode(), json.loads((folder / CONFIG).read_bytes())
            files |= (
                {} if "auto_map" in data else {CONFIG: json.dumps(data | {"auto_map": AUTO_MAP}, indent=2).encode()}
            )
        head = (config.architectures or [""])[0]
    elif (folder / adapters.CONFIG_FILE).is_file() and (folder / adapters.WEIGHTS_FILE).is_file():
        data = json.loads((folder / adapters.CONFIG_FILE).read_bytes())
        pattern, head = adapters.from_saved(data)[:2] if KEY in data else (None, "")
        base = {"name": data.get("base_model_name_or_path") or "", "revision": data.get("revision")}
        is_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base["name"]) and not Path(base["name"]).exists()
        if not (is_id and (base["revision"] or HfApi().repo_exists(base["name"]))):
            raise InputError("this adapter's base model is not on the Hub; publish the merged checkpoint instead")
        names = [adapters.CONFIG_FILE, adapters.WEIGHTS_FILE]
        if "README.md" in files and "hf_swa" not in _text(files["README.md"], "README.md"):
            del files["README.md"]  # PEFT's empty form, which does not say how to load this
    else:
        raise InputError(f"{folder} holds no checkpoint: it has no {CONFIG}, and no adapter in safetensors")
    files |= {name: folder / name for name in names}
    measured = read_results(evaluated or folder) if evaluated or "results.json" in files else None
    if measured:
        digest = measured["after"] and CONFIG in files and measured["after"]["weights"]
        if measured["pattern"] != (pattern and pattern.to_dict()) or (digest and digest != weights_digest(folder)):
            raise InputError(
                f"the results in {evaluated or folder} are of another pattern or other weights than this checkpoint's; "
                "run `hf-swa eval` on it, and give that folder as --results"
            )
    if evaluated and measured:
        files |= report_files(measured) | {"results.json": json.dumps(measured, indent=1).encode()}
    if pattern and ("README.md" not in files or evaluated):
        name = base["name"] if base else None
        about: dict[str, Any] = {
            "name": name or folder.resolve().name,
            "on_hub": bool(name),
            "license": licence_of(name),
        }
        files["README.md"] = model_card(pattern, about, measured, head, CONFIG not in files).encode()
    return files


def _upload(files: dict[str, Path | bytes], repo: str, public: bool) -> str:
    api = HfApi()
    try:
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        info = api.model_info(repo)
        if info.private == public:
            raise InputError(
                f"{repo} exists and is {'private' if info.private else 'public'}, so nothing was sent; "
                f"{'leave out' if public else 'pass'} --public to upload there, or change its visibility on the Hub"
            )
        there = [file.rfilename for file in info.siblings or ()]
        stale = [name for name in there if (is_weight_file(name) or name in REPLACED) and name not in files]
        operations = [CommitOperationAdd(name, data) for name, data in sorted(files.items())]
        commit = api.create_commit(
            repo, [*operations, *map(CommitOperationDelete, stale)], commit_message="Upload with hf_swa"
        )
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise InputError(f"the Hub refuses to write to {repo}; log in with `hf auth login` ({error})") from error
        raise
    return str(commit.repo_url)
