"""What `generate` tells each call of the model."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Generation:
    """One `generate` call. It travels as the keyword argument `swa_generation`."""

    chunk: int | None = None  # its prefill_chunk_size
    is_assistant: bool = False  # it drafts for another model
    has_drafts: bool = False  # it checks drafts, and first sends the whole text, cached part included
    is_regular: bool = False  # after the prompt, each call adds one real token to every row
    replayer: Any = None
    has_begun: bool = False  # the prompt has been read
    follows_counts: bool = False  # its position_ids are those that the cache would count by itself
