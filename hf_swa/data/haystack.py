"""Hiding facts in a text of an exact length, and asking for them."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .prompts import Frame, encode

CONTROL_EVERY = 4
WAY_OUT = ' If the text does not say, answer "unknown".'


class TooShort(Exception):  # noqa: N818
    """The task does not fit in the length."""


class Fact(NamedTuple):
    """Statements to hide, each `gap` tokens after the start of the one before."""

    lines: tuple[str, ...]
    depth: float | None  # None: anywhere
    gap: int = 0


class Ask(NamedTuple):
    question: str
    stem: str  # how the reply begins
    items: tuple[tuple[str, Fact], ...]  # the answer: each item with the fact that gives it
    any_order: bool = False
    needs_question: bool = False  # otherwise plain text has the stem alone, which base models follow far better


class Item(NamedTuple):
    """A part of an answer that is right or wrong as a whole."""

    tokens: range  # within the answer
    depth: float | None
    distance: int  # from the end of its fact's first statement to the end of the prompt


class Question(NamedTuple):
    kind: str  # "needle"; "control", with the facts removed; or "refusal", about a fact that was never stated
    prompt: list[int]
    answer: list[int]
    items: list[Item]
    rivals: list[tuple[int, int]]  # (place in the answer, token) that would begin another right item instead

    def marked(self, tokenizer: Any, mark: str, each: bool) -> "Question":
        """With a mark such as ** around `each` item of the answer, or around them all."""
        spans = [item.tokens for item in self.items] or [range(len(self.answer))]
        texts = [tokenizer.decode(self.answer[span.start : span.stop]).strip() for span in spans]
        texts = [mark * (each or not index) + text for index, text in enumerate(texts)]
        answer, places = _listed(functools.partial(encode, tokenizer), texts, mark * each + ",")
        items = [item._replace(tokens=place) for item, place in zip(self.items, places, strict=False)]
        # After one opening mark, any item may come first.
        firsts = [encode(tokenizer, f" {mark}{text}") for text in texts[1:] if not each]
        rivals = _rivals(answer, places[not each :]) + [
            x for other in firsts for x in _parting(answer, places[0], other)
        ]
        return self._replace(answer=answer, items=items, rivals=rivals if self.rivals else [])


class Text(NamedTuple):
    ids: list[int]
    control: list[int]  # the same without the facts
    ends: dict[Fact, int]  # of each fact's first statement


class Wording(NamedTuple):
    encode: Callable[[str], list[int]]
    frame: Frame
    terse: bool  # only the stems, with no questions


class Haystack:
    """One sample at one length. Each prompt with its answer has exactly `length` tokens."""

    def __init__(self, wording: Wording, prose: Sequence[int], length: int, sample: int, seed: str) -> None:
        (self.encode, self.frame, self.terse), self.length = wording, length
        self.sample, self.seed = sample, seed
        self.rng, self.has_control = random.Random(f"{seed} {length} {sample}"), sample % CONTROL_EVERY == 0
        first = self.rng.randrange(len(prose))
        self.prose = [prose[(first + i) % len(prose)] for i in range(length)]

    def cue(self, ask: Ask) -> list[int]:
        if self.terse:
            return self.encode(f" {ask.stem}")
        if not (self.frame.closing or ask.needs_question):
            return self.encode(f"\n\n{ask.stem}")
        stem = (self.frame.lead if self.frame.closing else " ") + ask.stem
        return self.encode(f"\n\n{ask.question}") + self.frame.closing + self.encode(stem)

    def answer(self, ask: Ask) -> tuple[list[int], list[range]]:
        return _listed(self.encode, [text for text, _ in ask.items], ",")

    def room(self, asks: Sequence[Ask]) -> int:
        """The tokens left for the text."""
        size = self.length - len(self.frame.opening) - max(len(self.cue(ask) + self.answer(ask)[0]) for ask in asks)
        if size <= 0:
            raise TooShort
        return size

    def scatter(
        self, asks: Sequence[Ask], distractors: Sequence[Fact] = (), absent: Ask | None = None, alone: bool = False
    ) -> list[Question]:
        """Write the facts over the prose, and as many distractors as fit.

        The questions share one text, so that it is read once. With `alone`, or if their facts would take more than
        half of it, each has only its own.
        """
        size = self.room(asks)
        facts = list(dict.fromkeys(fact for ask in asks for _, fact in ask.items))
        taken = bytearray(size)
        starts = {fact: self._place(fact, taken) for fact in facts}
        if len(asks) > 1 and (None in starts.values() or taken.count(1) > size // 2):
            each = (self.scatter([ask], distractors, absent if ask is asks[0] else None) for ask in asks)
            return [question for questions in each for question in questions]
        control = self.prose[:size]
        for fact in distractors:
            if taken.count(1) <= size // 2 and (start := self._place(fact, taken)) is not None:
                self._write(control, fact, start)
        questions = []
        for group in [[ask] for ask in asks] if alone else [asks]:
            text = Text(list(control), control, {})
            for fact in (fact for ask in group for _, fact in ask.items):
                if (start := starts[fact]) is None:
                    raise TooShort
                text.ends[fact] = self._write(text.ids, fact, start)
            questions += self.ask(group, text, self.prose[size:])
        return questions + (self._refusal(absent, text.ids) if absent and not self.terse else [])

    def ask(self, asks: Sequence[Ask], text: Text, padding: list[int]) -> list[Question]:
        """`padding` follows the text where a question is shorter than the longest."""
        questions = []
        for ask in asks:
            cue, (answer, places) = self.cue(ask), self.answer(ask)
            ending = padding[: self.room([ask]) - len(text.ids)] + cue
            items = [
                Item(place, fact.depth, len(text.ids) + len(ending) - text.ends[fact])
                for place, (_, fact) in zip(places, ask.items, strict=True)
            ]
            rivals = _rivals(answer, places) if ask.any_order else []
            for kind, ids in [("needle", text.ids), ("control", text.control)][: 1 + self.has_control]:
                questions.append(Question(kind, self.frame.opening + ids + ending, answer, items, rivals))
        return questions

    def _refusal(self, ask: Ask, ids: list[int]) -> list[Question]:
        ask = ask._replace(question=ask.question + WAY_OUT, needs_question=True)
        cue, (answer, _) = self.cue(ask), self.answer(ask)
        size = self.length - len(self.frame.opening + cue + answer)
        text = (ids + self.prose[len(ids) :])[:size]
        return [Question("refusal", self.frame.opening + text + cue, answer, [], [])] if size > 0 else []

    def _spans(self, fact: Fact) -> list[range]:
        return [range(i * fact.gap, i * fact.gap + len(self.encode(f" {line}"))) for i, line in enumerate(fact.lines)]

    def _place(self, fact: Fact, taken: bytearray) -> int | None:
        """Take the free place nearest to the fact's depth."""
        spans = self._spans(fact)
        last = len(taken) - spans[-1].stop
        if any(a.stop > b.start for a, b in zip(spans, spans[1:], strict=False)):
            return None
        target = round((self.rng.random() if fact.depth is None else fact.depth) * last)
        for start in (target + sign * step for step in range(last + 1) for sign in (1, -1)):
            if 0 <= start <= last and all(taken.find(1, start + s.start, start + s.stop) < 0 for s in spans):
                for span in spans:
                    taken[start + span.start : start + span.stop] = b"\1" * len(span)
                return start
        return None

    def _write(self, ids: list[int], fact: Fact, start: int) -> int:
        spans = self._spans(fact)
        for span, line in zip(spans, fact.lines, strict=True):
            ids[start + span.start : start + span.stop] = self.encode(f" {line}")
        return start + spans[0].stop

    def fill(
        self, size: int, first: list[str], more: Callable[[], list[str]], label: Callable[[int], str] = lambda _: ""
    ) -> list[str]:
        """`first`, then `more()` while all fit in `size` tokens. Entry `i` also takes the tokens of `label(i)`."""
        entries: list[str] = []
        for new in itertools.chain([first], iter(more, None)):
            size -= sum(len(self.encode(label(i)) + self.encode(text)) for i, text in enumerate(new, len(entries)))
            if size < 0:
                break
            entries += new
        if not entries:
            raise TooShort
        return entries


def _listed(encode: Callable[[str], list[int]], texts: list[str], separator: str) -> tuple[list[int], list[range]]:
    """The tokens of a list, and the place of each item."""
    tokens: list[int] = []
    places = []
    for text in texts:
        tokens += encode(separator) if tokens else []
        places.append(range(len(tokens), len(tokens) + len(item := encode(f" {text}"))))
        tokens += item
    return tokens, places


def _rivals(answer: list[int], places: list[range]) -> list[tuple[int, int]]:
    """Where each later item parts from the current one."""
    pairs = itertools.combinations(places, 2)
    return [rival for place, later in pairs for rival in _parting(answer, place, answer[later.start : later.stop])]


def _parting(answer: list[int], place: range, other: list[int]) -> list[tuple[int, int]]:
    return [(at, token) for at, token in zip(place, other, strict=False) if answer[at] != token][:1]
