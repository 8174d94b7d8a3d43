"""The tasks of the needle grid. Their wording and their kinds of value never occur in calibration or training."""

import contextlib
import itertools
import math
import random
import re
import string
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .haystack import Ask, Fact, Haystack, Item, Question, Text, TooShort

PLACES = (
    "Lisbon Berlin Cairo Denver Geneva Havana Istanbul Kyoto Lagos Milan Naples Oxford Prague Seoul Athens Bristol "
    "Chicago Dallas Houston Jakarta Lima Munich Oslo Paris Quebec Rome Toronto Venice Warsaw Zurich"
).split()
OTHER_NUMBERS = "dock", "room", "track", "desk"
PEOPLE = "Anna Bruno Clara David Emma Felix Grace Henry Irene James Karen Louis".split()
THINGS = "book key ball cup hat pen map coin ring lamp rope spoon".split()
ROOMS = "kitchen office bedroom garage hallway cellar library attic studio bathroom".split()
CLASSES = [
    words.split()
    for words in (
        *("red blue green yellow purple", "dog horse sheep rabbit wolf", "March April June July October"),
        *("France Spain Brazil Japan Egypt", "apple pear cherry grape lemon", "knee elbow ankle wrist thumb"),
        *("iron copper zinc silver nickel", "mother sister uncle aunt nephew", "shirt coat skirt jacket scarf"),
        *("piano violin flute drum guitar", "oak pine maple birch willow", "rain snow fog hail thunder"),
        *("truck train bus tram ferry", "tennis golf rugby hockey boxing", "tea coffee milk beer juice"),
        "nurse lawyer farmer pilot baker",
    )
]
LEAD, COPIED = 32, 8  # tokens of a passage: those that are given, and those that are asked for


class Case(NamedTuple):
    """A question of the user's, with the text that answers it."""

    document: str
    question: str
    answer: str


@dataclass(frozen=True)
class Design:
    """What the tasks are built from."""

    depths: tuple[float, ...]
    distractors: int
    hops: int
    hop_distance: int | None
    window: int  # without a hop distance, hops are half of this apart, or less where that does not fit
    words: Sequence[str]
    needle: Case | None = None
    documents: Sequence[Case] = ()

    def gap(self, stack: Haystack, lines: Sequence[str]) -> int:
        least = max(len(stack.encode(f" {line}")) for line in lines)
        return self.hop_distance or max(min(self.window // 2, stack.length // 4 // (len(lines) - 1)), least)


def whole_words(vocabulary: Sequence[str]) -> list[str]:
    return sorted({piece[1:] for piece in vocabulary if re.fullmatch(r"[Ġ▁][a-z]{5,}", piece)})


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**4, 10**5))


def _stem(stack: Haystack, place: str, what: str = "gate") -> str:
    return f"{place}:" if stack.terse else f"The {what} number in {place} is"


def _lookup(stack: Haystack, place: str, depth: float | None, what: str = "gate") -> Ask:
    stem, value = _stem(stack, place, what), _number(stack.rng)
    return Ask(f"What is the {what} number in {place}?", stem, ((value, Fact((f"{stem} {value}.",), depth)),))


def _lookups(
    stack: Haystack, design: Design, one_place: bool = False, others: Sequence[str] = ("gate",)
) -> tuple[list[Ask], list[Fact], list[str]]:
    """A question for each depth; near-duplicates of their facts; and the places, of which the last is never named."""
    rng, count = stack.rng, len(design.depths)
    places = rng.sample(PLACES, len(PLACES))
    asks = [_lookup(stack, places[0 if one_place else i], depth) for i, depth in enumerate(design.depths)]
    spare = itertools.islice(itertools.cycle(places[count:-1]), design.distractors)
    return asks, [_lookup(stack, place, None, rng.choice(others)).items[0][1] for place in spare], places


def single(stack: Haystack, design: Design) -> list[Question]:
    asks, distractors, places = _lookups(stack, design, others=OTHER_NUMBERS)
    return stack.scatter(asks, distractors, _lookup(stack, places[-1], None), alone=True)


def multikey(stack: Haystack, design: Design) -> list[Question]:
    asks, distractors, places = _lookups(stack, design)
    return stack.scatter(asks, distractors, _lookup(stack, places[-1], None))


def multivalue(stack: Haystack, design: Design) -> list[Question]:
    asks, distractors, (place, *_) = _lookups(stack, design, one_place=True)
    items = tuple(ask.items[0] for ask in asks)
    ask = Ask(f"What are all the gate numbers in {place}?", f"The gate numbers in {place} are", items, any_order=True)
    return stack.scatter([ask], distractors)


def multiquery(stack: Haystack, design: Design) -> list[Question]:
    asks, distractors, places = _lookups(stack, design)
    order = stack.rng.sample(range(len(asks)), len(asks))
    names, items = ", ".join(places[i] for i in order), tuple(asks[i].items[0] for i in order)
    ask = Ask(f"What are the gate numbers in {names}?", f"The gate numbers in {names} are, in that order,", items)
    return stack.scatter([ask], distractors)


def multihop(stack: Haystack, design: Design) -> list[Question]:
    """RULER's variable tracking, with a chain at each depth."""
    names, asks = _distinct(lambda: "".join(stack.rng.choices(string.ascii_uppercase, k=5))), []
    for depth, value in zip(design.depths, _distinct(lambda: _number(stack.rng)), strict=False):
        chain = list(itertools.islice(names, design.hops + 1))
        lines = (f"VAR {chain[0]} = {value}.", *(f"VAR {b} = VAR {a}." for a, b in itertools.pairwise(chain)))
        fact = Fact(lines, depth, design.gap(stack, lines))
        question, stem = f"Which variables have the value {value}?", f"The variables with the value {value} are"
        asks.append(Ask(question, stem, tuple((name, fact) for name in chain), any_order=True))
    return stack.scatter(asks)


def reasoning(stack: Haystack, design: Design) -> list[Question]:
    """As BABILong's second task: who has the thing, and where did they go last?"""
    rng, asks, count = stack.rng, [], len(design.depths)
    for depth, person, thing in zip(design.depths, rng.sample(PEOPLE, count), rng.sample(THINGS, count), strict=True):
        rooms = rng.sample(ROOMS, 2)
        lines = (f"{person} took the {thing}.", *(f"{person} walked to the {room}." for room in rooms))
        fact = Fact(lines, depth, design.gap(stack, lines))
        asks.append(Ask(f"Where is the {thing} now?", f"The {thing} is in the", ((rooms[-1], fact),)))
    return stack.scatter(asks)


def key_value(stack: Haystack, design: Design) -> list[Question]:
    """As in Lost in the Middle: the whole text is a JSON object of random UUIDs."""

    def pair() -> tuple[str, str]:
        return str(uuid.UUID(int=stack.rng.getrandbits(128))), str(uuid.UUID(int=stack.rng.getrandbits(128)))

    def line(key: str, value: str) -> str:
        return f'\n"{key}": "{value}",'

    asks = [
        Ask(f'What is the value of "{key}"?', f'"{key}":', ((f'"{value}', Fact((line(key, value),), depth)),))
        for depth, (key, value) in zip(design.depths, iter(pair, None), strict=False)
    ]
    return _among_lines(stack, asks, lambda: line(*pair()), "{", "\n}")


def many_shot(stack: Haystack, design: Design) -> list[Question]:
    """The whole text is labelled examples. Each class that is asked about has all its examples at one depth."""
    rng, count, shots = stack.rng, len(design.depths), min(max(stack.length // 256, 2), 16)
    kinds = [rng.sample(words, len(words)) for words in rng.sample(CLASSES, count + 4)]
    classes = list(zip(kinds, map(str, rng.sample(range(10, 100), len(kinds))), strict=True))

    def other() -> str:
        words, label = rng.choice(classes[count:])
        return f"\n{rng.choice(words)}: {label}"

    asks = []
    for depth, (words, label) in zip(design.depths, classes, strict=False):
        lines = [line for shot in range(shots) for line in (other(), f"\n{words[shot % len(words)]}: {label}")]
        stem = f"{other()}{other()}\n{words[0]}:".lstrip()
        asks.append(Ask("Label each word as above.", stem, ((label, Fact(("".join(lines),), depth)),)))
    return _among_lines(stack, asks, other)


def _among_lines(
    stack: Haystack, asks: list[Ask], line: Callable[[], str], start: str = "", end: str = ""
) -> list[Question]:
    """The text is a list of lines, with each ask's fact at its depth. The control has other lines in their place."""
    size, facts = stack.room(asks), [ask.items[0][1] for ask in asks]
    opening, closing, hidden = stack.encode(start), stack.encode(end), [fact.lines[0] for fact in facts]
    others = stack.fill(size - len(opening + closing), hidden, lambda: [line()])[len(hidden) :]
    lines = list(others)
    for index, fact in enumerate(facts):
        lines.insert(index + round((fact.depth or 0) * len(others)), fact.lines[0])

    def tokens(lines: list[str]) -> list[int]:
        ids = opening + [token for text in lines for token in stack.encode(text)] + closing
        return (stack.prose + ids)[-size:]

    ids, after, ends = tokens(lines), len(closing), {}
    for text in reversed(lines):
        ends[text], after = size - after, after + len(stack.encode(text))
    control = tokens(["".join(line() for _ in range(text.count("\n"))) if text in hidden else text for text in lines])
    asked = Text(ids, control, {fact: ends[fact.lines[0]] for fact in facts})
    return stack.ask(asks, asked, stack.encode("\n")[-1:] * stack.length)


def copying(stack: Haystack, design: Design) -> list[Question]:
    """The reply begins with the first tokens of a passage of the text, and has to go on with it word for word."""
    ask = Ask("Repeat that passage of the text word for word.", "", ())
    ending = stack.cue(ask)
    size = stack.length - len(stack.frame.opening + ending) - LEAD - COPIED
    if (last := size - LEAD - COPIED) < len(design.depths):
        raise TooShort
    ids, control, starts = stack.prose[:size], stack.prose[:size], [round(depth * last) for depth in design.depths]
    for start in starts:
        span = slice(start, start + LEAD + COPIED)
        control[span] = stack.rng.sample(ids[span], LEAD + COPIED)
        if _occurrences(ids, ids[start + LEAD : start + LEAD + COPIED]) > 1:
            ids[span] = stack.rng.sample(ids[span], LEAD + COPIED)  # or the answer might lie nearer too
    return [
        Question(
            kind,
            stack.frame.opening + text + ending + ids[start : start + LEAD],
            ids[start + LEAD : start + LEAD + COPIED],
            [Item(range(COPIED), depth, size + len(ending) - start - COPIED)],
            [],
        )
        for depth, start in zip(design.depths, starts, strict=True)
        for kind, text in [("needle", ids), ("control", control)][: 1 + stack.has_control]
    ]


def _occurrences(ids: list[int], run: list[int]) -> int:
    return sum(ids[at : at + len(run)] == run for at, token in enumerate(ids) if token == run[0])


def common_words(stack: Haystack, design: Design) -> list[Question]:
    """As RULER: in a numbered list ten words occur 30 times and the others 3, or 6 and 1 below 4,096 tokens."""
    often, seldom = (30, 3) if stack.length >= 4096 else (6, 1)
    known = stack.rng.sample(design.words, min(len(design.words), stack.length))
    words = (f" {word}" for word in itertools.chain(known, _distinct(lambda: _letters(stack.rng))))
    common = list(itertools.islice(words, 10))
    ask = _ask_for_words("Which ten words occur most often in the list?", "The ten most common words are", common)
    entries = stack.fill(stack.room([ask]), common * often, lambda: [next(words)] * seldom, _numeral)
    return _word_list(stack, ask, entries, _numeral, {word: next(words) for word in common})


def frequent_words(stack: Haystack, design: Design) -> list[Question]:
    """As RULER: invented words follow Zipf's law with exponent 2, and the first is replaced by dots."""
    names = (f" {word}" for word in _distinct(lambda: _letters(stack.rng)))
    words = [" ...", *itertools.islice(names, max(stack.length // 50, 8))]
    question = "Apart from the dots, which three words occur most often?"
    ask = _ask_for_words(question, "The three most frequent words are", words[1:4])

    def added(step: int) -> list[str]:
        """After `step` steps, the word of rank k has occurred step / k² times."""
        return [word for k, word in enumerate(words[: math.isqrt(step)], 1) if step % k**2 == 0]

    steps = itertools.count(33)  # from here on, the third word leads the fourth
    first = [word for step in range(1, 33) for word in added(step)]
    entries = stack.fill(stack.room([ask]), first, lambda: added(next(steps)))
    return _word_list(stack, ask, entries, lambda _: "", {word: next(names) for word in words[1:4]})


def _letters(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=6))


def _numeral(index: int) -> str:
    return f" {index + 1}."


def _distinct(draw: Callable[[], str]) -> Iterator[str]:
    seen = set()
    while True:
        if (value := draw()) not in seen:
            seen.add(value)
            yield value


def _ask_for_words(question: str, stem: str, words: list[str]) -> Ask:
    return Ask(question, stem, tuple((word.strip(), Fact((), None)) for word in words), any_order=True)


def _word_list(
    stack: Haystack, ask: Ask, entries: list[str], label: Callable[[int], str], stand_ins: dict[str, str]
) -> list[Question]:
    """The evidence is spread over the whole text, so it has no depth. The control has other words in its place."""
    stack.rng.shuffle(entries)

    size = stack.room([ask])

    def tokens(swap: dict[str, str]) -> list[int]:
        ids = [t for i, word in enumerate(entries) for t in stack.encode(label(i)) + stack.encode(swap.get(word, word))]
        return (stack.prose + ids)[-size:]

    return stack.ask([ask], Text(tokens({}), tokens(stand_ins), {ask.items[0][1]: 0}), [])


def _about(case: Case, stack: Haystack, design: Design) -> list[Question]:
    stem = f"{case.question} Answer:" if stack.terse else "Answer:"
    facts = (Fact((case.document,), depth) for depth in design.depths)
    asks = [Ask(case.question, stem, ((case.answer, fact),), needs_question=True) for fact in facts]
    return stack.scatter(asks, alone=True)


def needle(stack: Haystack, design: Design) -> list[Question]:
    assert design.needle
    return _about(design.needle, stack, design)


def documents(stack: Haystack, design: Design) -> list[Question]:
    """One of the user's documents among the others. A sample asks the same at every length that its document fits."""
    cases = random.Random(stack.seed).sample(design.documents, len(design.documents))
    others = stack.rng.sample(cases, len(cases))
    for case in [cases[stack.sample % len(cases)], *others]:
        with contextlib.suppress(TooShort):
            stack.prose[:] = _among(others, case, stack)
            return _about(case, stack, design)
    raise TooShort


def _among(cases: list[Case], case: Case, stack: Haystack) -> list[int]:
    if len(case.document) > 32 * stack.length or len(stack.encode(f" {case.document}")) >= stack.length:
        raise TooShort
    others = dict.fromkeys(other.document for other in cases if other.document != case.document)
    tokens = itertools.chain((token for text in others for token in stack.encode(f"\n\n{text}")), stack.prose)
    return list(itertools.islice(tokens, stack.length))


class Task(NamedTuple):
    build: Callable[[Haystack, Design], list[Question]]
    passes: float  # about how many times one sample has the model read its length


TASKS = {
    "multikey": Task(multikey, 1.75),
    "single": Task(single, 4.0),
    "multivalue": Task(multivalue, 1.25),
    "multiquery": Task(multiquery, 1.25),
    "multihop": Task(multihop, 1.75),
    "common-words": Task(common_words, 1.25),
    "frequent-words": Task(frequent_words, 1.25),
    "key-value": Task(key_value, 1.75),
    "reasoning": Task(reasoning, 1.75),
    "copy": Task(copying, 1.5),
    "many-shot": Task(many_shot, 1.5),
}
USER_TASKS = {"needle": Task(needle, 4.0), "documents": Task(documents, 4.0)}
