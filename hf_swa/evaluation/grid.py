"""The needle grid's questions: for each task and length, the same seeded samples for every model."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

from ..data.haystack import Haystack, Question, TooShort, Wording
from ..data.prompts import Frame, encode
from ..data.tasks import TASKS, USER_TASKS, Design
from .reading import Reader
from .scoring import score

KINDS = ("needle", "control", "refusal")


class Grid:
    def __init__(self, tokenizer: Any, design: Design, chat: bool, seed: int, shortest: int) -> None:
        """If the `shortest` length leaves no room for sentences, all wording is terse and has no chat template."""
        self.tokenizer, self.design, self.seed = tokenizer, design, seed
        plain, cached = Frame.plain(tokenizer), functools.lru_cache(2**16)(functools.partial(encode, tokenizer))
        self.wording = Wording(cached, Frame.chat(tokenizer) if chat else plain, terse=False)
        if not self.fits("multikey", shortest):
            self.wording = Wording(cached, plain, terse=True)

    def questions(self, task: str, length: int, sample: int, prose: Sequence[int]) -> list[Question]:
        stack = Haystack(self.wording, prose, length, sample, f"{task} {self.seed}")
        with contextlib.suppress(TooShort):
            return (TASKS | USER_TASKS)[task].build(stack, self.design)
        return []

    def fits(self, task: str, length: int) -> bool:
        return length > 0 and all(self.questions(task, length, sample, [0]) for sample in range(4))

    def measure(
        self,
        reader: Reader,
        task: str,
        length: int,
        samples: int,
        prose: Sequence[int],
        limit: float = math.inf,
        kinds: Sequence[str] = KINDS,
    ) -> dict[str, list[dict[str, Any]]]:
        records: dict[str, list[dict[str, Any]]] = {kind: [] for kind in KINDS}
        for sample in range(samples):
            questions = [each for each in self.questions(task, length, sample, prose) if each.kind in kinds]
            for kind, record in score(reader, self.tokenizer, questions, limit):
                records[kind].append({"task": task, "length": length, "sample": sample, **record})
        return records
