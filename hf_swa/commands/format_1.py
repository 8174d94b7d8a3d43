"""Resuming a folder of format 1, with the step counts that its recorded speed gave, and its split of the data."""

from typing import Any

import numpy as np

from ..data.corpus import Corpus, Document, documents_in_order
from ..data.files import Data
from ..planning.effort import DEFAULT_EFFORT
from .options import ONLY_MEANS
from .output import OutputFolder, Record

MARK = "began_in_format_1"  # among a folder's chosen defaults
MOST_STEPS = 400


def chosen(output: OutputFolder, calibration_length: int | None, step_tokens: float) -> dict[str, Any]:
    if not output.is_done("machine"):
        return {MARK: True}
    machine = output.result("machine")

    def steps(seconds: int, tokens: float, most: int) -> int:
        return min(max(int(seconds / (5.0 * tokens * machine["seconds_per_token"])) // 20, 1) * 20, most)

    calibration = {"calibration_steps": steps(170, calibration_length, 200)} if calibration_length else {}
    return {MARK: True, "dtype": machine["dtype"], "steps": steps(400, step_tokens, MOST_STEPS), **calibration}


def corpus(data: Data, tokenizer: Any, tokens: int, holds_out: bool, chat: bool) -> Corpus:
    """The first quarter is held out, up to 2^18 tokens. That cuts a text but not a conversation."""
    documents = documents_in_order(data, tokenizer, min(max(tokens + 2**18, 2**20), 2**29), chat)
    if not (holds_out and documents):
        return Corpus(documents, [])
    ends = np.cumsum([len(document.ids) for document in documents])
    last = int(np.searchsorted(ends, count := min(ends[-1] // 4, 2**18)))
    held_out, train, (ids, replies) = documents[: last + 1], documents[last + 1 :], documents[last]
    if replies is None and (extra := ends[last] - count):
        held_out[-1], train = Document(ids[:-extra]), [Document(ids[-extra:]), *train]
    return Corpus(train, held_out)


def migrated(record: Record) -> Record:
    job = {name: value for name, value in record.job.items() if name not in ONLY_MEANS}
    return record._replace(job=job | {"effort": DEFAULT_EFFORT})
