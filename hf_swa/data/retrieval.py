"""Synthetic retrieval samples for calibration and training.

Their wording and their kinds of value are kept apart from the needle grid's, which hides plain numbers.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from .prompts import Frame, Sample, encode, insert, is_chat_model

WORDS = (
    "amber anchor apple badger basket birch bottle button candle canyon carpet cedar cherry copper cotton dragon "
    "eagle engine falcon feather garden ginger hammer harbor helmet island jacket jungle kettle ladder lantern "
    "lemon marble meadow mirror monkey needle orange otter pepper pillow planet pocket purple rabbit ribbon river "
    "rocket saddle shadow silver spider summer thunder tiger tunnel velvet violin walnut willow window winter "
    "yellow zebra"
).split()
MONTHS = ("January February March April May June July August September October November December").split()


def _name(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3))).title()


def _code(rng: random.Random) -> str:
    return rng.choice(string.ascii_uppercase) + "".join(rng.choices(string.digits * 6 + "ABCDEF", k=rng.randint(4, 6)))


# What a fact is about, and how to draw its value.
KINDS: list[tuple[list[str], Callable[[random.Random], str]]] = [
    (["serial", "reference", "licence plate", "booking ID"], _code),
    (["password", "motto", "nickname", "call sign"], lambda rng: " ".join(rng.sample(WORDS, rng.randint(1, 3)))),
    (["owner", "author", "home town", "manager"], lambda rng: " ".join(_name(rng) for _ in range(rng.randint(1, 2)))),
    (["deadline", "birthday"], lambda rng: f"{rng.randint(1, 28)} {rng.choice(MONTHS)} {rng.randint(1500, 2099)}"),
    (["price", "budget", "balance"], lambda rng: f"{rng.uniform(10, 9999):.2f} euros"),
    (["phone line", "account"], lambda rng: f"{rng.randint(100, 999)}-{rng.randint(100, 999)}"),
]
WORDINGS = (
    "The {what} for {who} is",
    "{who}'s {what} was",
    "Remember that {who} has the {what}",
    "According to the file, the {what} listed under {who} is",
    "{who} - {what}:",
    "We agreed on a {what} for {who}, namely",
)
QUESTIONS = ("What is the {what} for {who}?", "Tell me {who}'s {what}.", "Which {what} goes with {who}?")
WORD = re.compile(r"[Ġ▁][^\W\d_]{4,}")  # a token that starts a word, in byte-level or SentencePiece spelling
COMMONEST = 100  # tokens that are never swapped for invented words
SCORED = 256  # about this many tokens of a sample's text count in the loss


class RetrievalSamples:
    """Prose with facts hidden further back than `window`, and questions about them at the end.

    Half of the samples have forward jumps in their position ids, up to `reach`, so that short samples also show the
    model long distances. Sample `i` depends only on the seed and on `i`.
    """

    def __init__(
        self, tokenizer: Any, text: np.ndarray, length: int, window: int, reach: int, seed: int, invented: float = 0.5
    ) -> None:
        self.tokenizer, self.text, self.seed, self.invented = tokenizer, text, seed, invented
        self.length, self.window, self.reach = length, window, reach
        self.commonest = set(np.bincount(text).argsort(kind="stable")[-COMMONEST:].tolist())
        self.frames = [Frame.plain(tokenizer)] * 2 + ([Frame.chat(tokenizer)] if is_chat_model(tokenizer) else [])

    def __getitem__(self, index: int) -> Sample:
        rng = random.Random(f"retrieval {self.seed} {index}")
        frame = rng.choice(
            [frame for frame in self.frames if len(frame.opening + frame.closing) <= max(self.length // 4, 1)]
        )
        room = self.length - len(frame.opening + frame.closing)
        facts = self._facts(rng, bool(frame.closing), budget=min(room - self.window // 2, room * 2 // 3))
        ending, answers = list(frame.closing), [False] * len(frame.closing)
        for _, cue, value in rng.sample(facts, len(facts)):
            ending += cue + value
            answers += [False] * (len(cue) - 1) + [True] * (len(value) - 1) + [False] * 2
        count = self.length - len(frame.opening) - len(ending) - sum(len(fact) for fact, _, _ in facts)
        filler = self._prose(rng, max(count, 0))
        last_place = max(count - self.window, count // 4, 0)
        body, _ = insert(filler, [(rng.randint(min(4, last_place), last_place), fact) for fact, _, _ in facts])
        ids = (frame.opening + body + ending)[: self.length]
        answers = ([False] * (len(frame.opening) + len(body)) + answers)[: self.length]
        positions = self._positions(rng, len(frame.opening) + len(body), len(filler) - last_place)
        stride = -(-self.length // SCORED)
        return Sample(ids, positions, [i % stride == index % stride for i in range(self.length)], answers)

    def _prose(self, rng: random.Random, count: int) -> list[int]:
        """A stretch of the text, with the share `invented` of its recurring words swapped for invented ones.

        Real documents have names and terms that only their earlier mentions explain. A model's own samples have few.
        """
        ids = self.text[(rng.randrange(len(self.text)) + np.arange(count)) % len(self.text)].tolist()
        recurring = [token for token, times in Counter(ids).items() if times > 1 and token not in self.commonest]
        invented = {
            token: encode(self.tokenizer, f" {_name(rng)}")
            for token, piece in zip(recurring, self.tokenizer.convert_ids_to_tokens(recurring), strict=True)
            if WORD.fullmatch(piece or "") and rng.random() < self.invented
        }
        return [new for token in ids for new in invented.get(token, [token])][:count]

    def _facts(self, rng: random.Random, chat: bool, budget: int) -> list[tuple[list[int], list[int], list[int]]]:
        """(statement, cue, value) for as many facts as fit. Facts often differ only in whom they are about."""
        facts: list[tuple[list[int], list[int], list[int]]] = []
        for who in rng.sample([word.title() for word in WORDS] + [_name(rng) for _ in range(32)], 12):
            if not facts or rng.random() < 0.3:
                topics, draw = rng.choice(KINDS)
                what, wording = rng.choice(topics), rng.choice(WORDINGS)
                question = rng.choice(QUESTIONS) + " " if chat or rng.random() < 0.4 else ""
                asked = wording if rng.random() < 0.7 else rng.choice(WORDINGS)
            stem, cue = (
                encode(self.tokenizer, " " + text.format(what=what, who=who)) for text in (wording, question + asked)
            )
            value = encode(self.tokenizer, f" {draw(rng)}") + encode(self.tokenizer, ".")[:1]
            budget -= len(stem + cue) + 2 * len(value)
            if budget < 0 and facts:
                break
            facts.append((stem + value, cue, value))
        return facts

    def _positions(self, rng: random.Random, body_end: int, free: int) -> list[int]:
        """At most one jump, in the prose between the last fact and the questions."""
        if rng.random() < 0.5 or self.reach <= self.length:
            return list(range(self.length))
        at, jump = body_end - rng.randint(free // 2, max(free, 0)), rng.randint(0, self.reach - self.length)
        return [i + jump * (i >= at) for i in range(self.length)]
