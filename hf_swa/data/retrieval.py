"""Samples for calibration and training, whose tokens depend on what lies beyond the window."""

import itertools
import random
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from .facts import draw_facts, invented_name
from .prompts import Frame, Sample, encode, insert, is_chat_model

WORD = re.compile(r"[Ġ▁][^\W\d_]{4,}")  # a token that starts a word, in byte-level or SentencePiece spelling
COMMONEST = 100  # tokens that are never swapped for invented words
SCORED = 256  # about this many tokens of a sample's text count in the loss
CUE = 3  # tokens of a repeated passage that come before it can be recognised
REQUEST = "\n\nRepeat the text above exactly."


class _Draft(NamedTuple):
    ids: list[int]
    retrieved: list[bool]
    gap: range  # a jump in the positions may come before any of these tokens


class RetrievalSamples:
    """Three kinds of far dependence in turn: facts to look up, passages to repeat, and prose that takes up a thread.

    Half of the samples have a forward jump in their position ids, up to `reach`, so that short samples also show the
    model long distances. Sample `i` depends only on the seed and on `i`.
    """

    def __init__(self, tokenizer: Any, text: np.ndarray, length: int, window: int, reach: int, seed: int) -> None:
        self.tokenizer, self.text, self.seed = tokenizer, text, seed
        self.length, self.window, self.reach = length, window, reach
        self.commonest = set(np.bincount(text).argsort(kind="stable")[-COMMONEST:].tolist())
        frames = [Frame.plain(tokenizer)] * 2 + ([Frame.chat(tokenizer)] if is_chat_model(tokenizer) else [])
        self.frames = [frame for frame in frames if len(frame.opening + frame.closing) <= max(length // 4, 1)]

    def __getitem__(self, index: int) -> Sample:
        rng, kinds = random.Random(f"retrieval {self.seed} {index}"), (self._lookups, self._repeats, self._threads)
        ids, retrieved, gap = kinds[(0, 1, 0, 2)[index % 4]](rng)
        at, jump = rng.choice(gap), rng.randint(0, max(self.reach - self.length, 0)) * (rng.random() < 0.5)
        positions, stride = [i + jump * (0 < at <= i) for i in range(self.length)], -(-self.length // SCORED)
        scored = [i % stride == index % stride for i in range(self.length)]
        return Sample(ids[: self.length], positions, scored, retrieved[: self.length])

    def recital(self, index: int) -> tuple[list[int], slice]:
        """A passage, a request to repeat it, and the passage again at the end; and where it first stands."""
        frame, start = self.frames[-1], random.Random(f"recital {self.seed} {index}").randrange(len(self.text))
        request = encode(self.tokenizer, REQUEST)[: self.length // 8] + frame.closing
        passage = self._stretch(start, (self.length - len(frame.opening + request)) // 2)
        return frame.opening + passage + request + passage, slice(len(frame.opening), len(frame.opening + passage))

    def _lookups(self, rng: random.Random) -> _Draft:
        frame = rng.choice(self.frames)
        room = self.length - len(frame.opening + frame.closing)
        facts = draw_facts(self.tokenizer, rng, bool(frame.closing), min(room - self.window // 2, room * 2 // 3))
        ending, answers = list(frame.closing), [False] * len(frame.closing)
        for _, cue, value in rng.sample(facts, len(facts)):
            ending += cue + value
            answers += [False] * (len(cue) - 1) + [True] * (len(value) - 1) + [False] * 2
        count = max(self.length - len(frame.opening + ending) - sum(len(fact.statement) for fact in facts), 0)
        last_place = max(count - self.window, count // 4)
        places = [(rng.randint(min(4, last_place), last_place), fact.statement) for fact in facts]
        body = frame.opening + insert(self._prose(rng, count), places)[0]
        free = count - last_place
        return _Draft(body + ending, [False] * len(body) + answers, range(len(body) - free, len(body) - free // 2 + 1))

    def _repeats(self, rng: random.Random) -> _Draft:
        """The last quarter quotes the rest. Half of the passages are scrambled, so that only copying predicts them."""
        ids, end = self._threads(rng).ids, self.length - self.length // 4
        far, passages, at = max(end - self.window, end // 2), [], end
        while at < self.length:
            size = min(rng.randint(12, 32), self.length - at, far // 2 + 1)
            start = rng.randint((far - size) // 16, far - size)
            if rng.random() < 0.5:
                ids[start + CUE : start + size] = [int(rng.choice(self.text)) for _ in range(size - CUE)]
            passages.append(slice(start, start + size))
            at += size
        retrieved = [CUE <= i < x.stop - x.start for x in passages for i in range(1, x.stop - x.start + 1)]
        quotes = [token for passage in passages for token in ids[passage]]
        return _Draft(ids[:end] + quotes, [False] * end + retrieved, range(far, end + 1))

    def _threads(self, rng: random.Random) -> _Draft:
        opening = self.frames[0].opening
        ids = opening + self._prose(rng, self.length - len(opening))
        return _Draft(ids, [False] * self.length, range(self.length // 4, self.length // 2 + 1))

    def _prose(self, rng: random.Random, count: int) -> list[int]:
        """Two texts take turns of about a window, so each goes on from words that the window has lost."""
        strands = itertools.cycle([iter(self._renamed(rng, count)) for _ in range(2)])
        ids: list[int] = []
        while len(ids) < count:
            ids += itertools.islice(next(strands), rng.randint(self.window // 2 + 1, self.window * 3 // 2))
        return ids[:count]

    def _stretch(self, start: int, count: int) -> list[int]:
        return self.text[(start + np.arange(count)) % len(self.text)].tolist()

    def _renamed(self, rng: random.Random, count: int) -> list[int]:
        """A stretch of the text, with half of its recurring words swapped for invented ones.

        Real documents have names and terms that only their earlier mentions explain. A model's own samples have few.
        """
        ids = self._stretch(rng.randrange(len(self.text)), count)
        recurring = [token for token, times in Counter(ids).items() if times > 1 and token not in self.commonest]
        invented = {
            token: encode(self.tokenizer, f" {invented_name(rng)}")
            for token, piece in zip(recurring, self.tokenizer.convert_ids_to_tokens(recurring), strict=True)
            if WORD.fullmatch(piece or "") and rng.random() < 0.5
        }
        return [new for token in ids for new in invented.get(token, [token])][:count]
