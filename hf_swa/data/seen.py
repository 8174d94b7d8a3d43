"""A compact record of the text that a model was trained on, and finding that text again."""

import base64
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import InputError
from ..spec import formats
from .layouts import Item
from .split import HEAD

SPAN = 64
_WEIGHTS = np.cumprod(np.full(SPAN, 0x9E3779B97F4A7C15, dtype=np.uint64))


def _hashes(ids: np.ndarray, step: int) -> np.ndarray:
    """Of the runs of `SPAN` tokens that start every `step` tokens, or of the whole of a shorter document."""
    width = min(SPAN, len(ids))
    return sliding_window_view(ids.astype(np.uint64) + np.uint64(1), width)[::step] @ _WEIGHTS[:width]


def requests(item: Item) -> list[int]:
    """A hash of all that is said up to each turn that a model would answer, in any spacing or letter case."""
    digest, found = hashlib.blake2b(digest_size=8), []
    for message in item.messages or [{"role": "user", "content": item.text}]:
        digest.update("".join(message["content"][:HEAD].lower().split()).encode())
        if message["role"] not in ("assistant", "system"):
            found.append(int.from_bytes(digest.digest()))
    return found


class Seen:
    """A hash for each block of `SPAN` tokens, and for each of the `requests`.

    Any run of twice as many tokens holds a whole block, wherever it turns up.
    """

    def __init__(self, *hashes: np.ndarray) -> None:
        self.hashes = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))

    @classmethod
    def of(cls, documents: Iterable[np.ndarray]) -> "Seen":
        return cls(*(_hashes(part, SPAN) for ids in documents if len(ids) for part in (ids, ids[-SPAN:])))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.hashes, other.hashes)

    def _knows(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), dtype=bool)
        return self.hashes[np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)] == hashes

    def has(self, hashes: Sequence[int] | np.ndarray) -> bool:
        """Whether there are any, and all are known."""
        return bool(len(hashes) and self._knows(np.array(hashes, np.uint64)).all())

    def blocks_in(self, ids: np.ndarray) -> set[int]:
        """The known blocks that occur anywhere in these tokens."""
        runs = _hashes(ids, 1) if len(ids) else np.empty(0, np.uint64)
        return set(runs[self._knows(runs)].tolist())

    def covers(self, ids: np.ndarray) -> np.ndarray:
        """A flag for each token in a known block, or so near one that it may belong to the same passage."""
        flags = np.zeros(len(ids), dtype=bool)
        if len(ids) and len(self.hashes):
            for start in self._knows(_hashes(ids, 1)).nonzero()[0]:
                flags[max(start - SPAN + 1, 0) : start + 2 * SPAN - 1] = True
        return flags

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": formats.SEEN.version,
            "hashes": base64.b64encode(self.hashes.astype("<u8").tobytes()).decode(),
        }

    @classmethod
    def from_dict(cls, data: Any) -> "Seen":
        formats.SEEN.check(data, {"hashes"})
        try:
            return cls(np.frombuffer(base64.b64decode(data["hashes"], validate=True), "<u8"))
        except (ValueError, TypeError) as error:
            raise InputError(f"the record of trained text is damaged: {error}") from error

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Seen":
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
