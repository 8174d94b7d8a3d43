"""The version of each stored format. A release reads its own and all earlier ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError


class Format(NamedTuple):
    name: str
    version: int

    def check(self, data: Any, keys: set[str]) -> None:
        """Refuse stored data that this release would misread."""
        if not isinstance(data, Mapping) or "format_version" not in data:
            raise InputError(f"this is not an hf_swa {self.name}: it has no format_version")
        if type(version := data["format_version"]) is not int or version < 1:
            raise InputError(f"format_version must be a whole number of at least 1, got {version!r}")
        if version > self.version:
            raise InputError(
                f"this {self.name} has format version {version}, and this hf_swa reads up to {self.version}; "
                "upgrade hf_swa"
            )
        if unknown := set(data) - keys - {"format_version"}:
            raise InputError(f"unknown keys in the {self.name}: {', '.join(sorted(map(str, unknown)))}")
        if missing := keys - set(data):
            raise InputError(f"missing keys in the {self.name}: {', '.join(sorted(missing))}")


PATTERN = Format("pattern", 2)
CHECKPOINT = Format("checkpoint", 1)
ADAPTER = Format("adapter", 2)
SCORES = Format("scores file", 1)
SEEN = Format("record of trained text", 1)
MANIFEST = Format("upload manifest", 1)
RECIPE = Format("recipe", 1)
OUTPUT_FOLDER = Format("output folder", 2)
RESULTS = Format("results file", 3)
