"""Taking local paths and Hub tokens out of a file that is about to be published."""

import json
import re
from pathlib import Path
from typing import Any

_TOKEN = re.compile(r"\b(?:hf|api_org)_[A-Za-z0-9]{30,}")
_PATH = re.compile(r"(?:file://|(?<![\w+/.-]))(~|[A-Za-z]:|)((?:[/\\][\w.@+-]+){2,})")
_PATH_KEY = re.compile(r".*(path|file|dir|folder)")
_LOCAL = "home Users root tmp mnt data scratch work workspace content gpfs lustre nfs fsx opt srv var Volumes".split()
_SYSTEM = "bin dev etc lib proc sbin sys usr".split()


def _last_part(match: re.Match[str]) -> str:
    parts = re.split(r"[/\\]", match[2])[1:]
    is_local = parts[0] in _LOCAL or (parts[0] not in _SYSTEM and Path("/", parts[0]).is_dir())
    if not (match[1] or (is_local and match[2][0] == "/")):
        return match[0]
    return "~" if len(parts) == 2 and parts[0] in ("home", "Users") else parts[-1]


def _prose(text: str) -> str:
    return _TOKEN.sub("[removed]", _PATH.sub(_last_part, text))


def _value(value: Any, key: str, is_config: bool) -> Any:
    """A config's templates and labels may look like paths, and must stay as they are."""
    if isinstance(value, dict):
        return {name: _value(each, name, is_config) for name, each in value.items()}
    if isinstance(value, list):
        return [_value(each, key, is_config) for each in value]
    if not isinstance(value, str):
        return value
    if re.match(r"[/~]|[A-Za-z]:[/\\]", value) and _PATH_KEY.fullmatch(key):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return _TOKEN.sub("[removed]", value) if is_config else _prose(value)


def scrub(name: str, text: str) -> str:
    """Only a path's last part stays. A file with nothing to remove is returned as it is."""
    if not name.endswith(".json"):
        return _prose(text)
    data = json.loads(text)
    clean = _value(data, "", is_config=name.endswith("config.json"))
    return text if json.dumps(clean) == json.dumps(data) else json.dumps(clean, indent=2) + "\n"
