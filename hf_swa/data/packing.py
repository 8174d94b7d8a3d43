"""Packing documents into rows of one length. Position ids restart at each, which gives each its own sinks."""

import random
import warnings
from typing import Any

import numpy as np

from ..errors import InputError
from .corpus import Document
from .prompts import Frame, Sample

OPEN_ROWS = 32  # how many unfilled rows a document may still be put into


class PackedSamples:
    """Sample `i` depends only on the seed and on `i`. A long text is split; a long conversation loses its end."""

    def __init__(
        self, tokenizer: Any, documents: list[Document], length: int, replies_only: bool, seed: int, packs: bool = True
    ) -> None:
        """Without `packs`, for a model that cannot keep documents apart, each has a row to itself."""
        self.packs = packs
        self.length, self.seed, self.replies_only = length, seed, replies_only
        opening = np.array(Frame.plain(tokenizer).opening, dtype=np.int32)
        ending = np.array([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id], dtype=np.int32)
        pieces = []
        for ids, replies in documents:
            if replies is None:
                parts = np.split(np.concatenate([ids, ending]), range(0, len(ids) + 1, length - len(opening))[1:])
                pieces += [Document(np.concatenate([opening, part])) for part in parts if len(part) > 1]
            elif not replies_only or replies[1:length].any():
                pieces.append(Document(ids[:length], replies[:length]))
        if not pieces:
            raise InputError(f"no conversation has an assistant's reply within its first {length} tokens")
        if cut := sum(replies is not None and len(ids) > length for ids, replies in documents):
            warnings.warn(
                f"{cut} of {len(documents)} conversations are longer than train_length ({length} tokens) and lose "
                "their end; those with no reply left teach nothing",
                stacklevel=2,
            )
        random.Random(seed).shuffle(pieces)
        self.rows: list[list[Document]] = []
        free: list[int] = []
        for piece in pieces:
            fits = (
                row for row in range(max(len(free) - OPEN_ROWS * packs, 0), len(free)) if free[row] >= len(piece.ids)
            )
            if (row := next(fits, len(free))) == len(free):
                self.rows.append([])
                free.append(length)
            self.rows[row].append(piece)
            free[row] -= len(piece.ids)

    def __getitem__(self, index: int) -> Sample:
        sample = Sample([], [], [], [])
        for ids, replies in self.rows[index % len(self.rows)]:
            wanted = replies[1:].tolist() if self.replies_only and replies is not None else [True] * (len(ids) - 1)
            sample.input_ids.extend(ids.tolist())
            sample.position_ids.extend(range(len(ids)))
            sample.scored.extend([*wanted, False])
        spare = self.length - len(sample.input_ids)  # filled by a document that counts for nothing
        sample.input_ids.extend([0] * spare)
        sample.position_ids.extend(range(spare) if self.packs else range(self.length - spare, self.length))
        sample.scored.extend([False] * spare)
        sample.retrieved.extend([False] * self.length)
        return sample
