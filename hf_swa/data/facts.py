"""Invented facts for calibration and training to look up.

Their wording is kept apart from the needle grid's, and no value has the form of one of its numbers or UUIDs.
"""

import random
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from .prompts import encode

WORDS = (
    "amber anchor apple badger basket birch bottle button candle canyon carpet cedar cherry copper cotton dragon "
    "eagle engine falcon feather garden ginger hammer harbor helmet island jacket jungle kettle ladder lantern "
    "lemon marble meadow mirror monkey needle orange otter pepper pillow planet pocket purple rabbit ribbon river "
    "rocket saddle shadow silver spider summer thunder tiger tunnel velvet violin walnut willow window winter "
    "yellow zebra"
).split()
MONTHS = ("January February March April May June July August September October November December").split()


def invented_name(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3))).title()


def _code(rng: random.Random) -> str:
    return rng.choice(string.ascii_uppercase) + "".join(rng.choices(string.digits * 6 + "ABCDEF", k=rng.randint(4, 6)))


def _digits(rng: random.Random) -> str:
    return "".join(rng.choices(string.digits, k=rng.randint(7, 10)))


def _letters(rng: random.Random) -> str:
    return " ".join(rng.choices("ABCDEFGH", k=rng.randint(5, 8)))


# What a fact is about, and how to draw its value.
KINDS: list[tuple[list[str], Callable[[random.Random], str]]] = [
    (["serial", "reference", "licence plate", "booking ID"], _code),
    (["password", "motto", "nickname", "call sign"], lambda rng: " ".join(rng.sample(WORDS, rng.randint(1, 3)))),
    (
        ["owner", "author", "home town", "manager"],
        lambda rng: " ".join(invented_name(rng) for _ in range(rng.randint(1, 2))),
    ),
    (["deadline", "birthday"], lambda rng: f"{rng.randint(1, 28)} {rng.choice(MONTHS)} {rng.randint(1500, 2099)}"),
    (["price", "budget", "balance"], lambda rng: f"{rng.uniform(10, 9999):.2f} euros"),
    (["phone line", "account"], lambda rng: f"{rng.randint(100, 999)}-{rng.randint(100, 999)}"),
    # In a small alphabet, only a match of several tokens finds the next one.
    (["ticket", "order ID"], _digits),
    (["barcode", "card"], _digits),
    (["meter reading", "invoice"], _digits),
    (["route", "seating plan", "answer key"], _letters),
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


class Tokens(NamedTuple):
    statement: list[int]
    cue: list[int]  # what asks for the value
    value: list[int]


def draw_facts(tokenizer: Any, rng: random.Random, chat: bool, budget: int) -> list[Tokens]:
    """As many as fit in `budget` tokens. Facts often differ only in whom they are about."""
    facts: list[Tokens] = []
    for who in rng.sample([word.title() for word in WORDS] + [invented_name(rng) for _ in range(32)], 12):
        if not facts or rng.random() < 0.3:
            topics, draw = rng.choice(KINDS)
            what, wording = rng.choice(topics), rng.choice(WORDINGS)
            question = rng.choice(QUESTIONS) + " " if chat or rng.random() < 0.4 else ""
            asked = wording if rng.random() < 0.7 else rng.choice(WORDINGS)
        stem, cue = (encode(tokenizer, " " + text.format(what=what, who=who)) for text in (wording, question + asked))
        value = encode(tokenizer, f" {draw(rng)}") + encode(tokenizer, ".")[:1]
        budget -= len(stem + cue) + 2 * len(value)
        if budget < 0 and facts:
            break
        facts.append(Tokens(stem + value, cue, value))
    return facts
