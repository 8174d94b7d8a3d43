"""The needle grid: can the model recall a number hidden at each depth of a text of each length?"""

import random
from typing import Any, NamedTuple

import torch

from ..attachment import CACHE
from ..data.prompts import Frame, encode, insert

CONTROL_EVERY = 4
DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
STEM = " The gate number in {} is"
SHORT_STEM = " {}:"  # for a context too short for the sentence
PLACES = "Lisbon Berlin Cairo Denver Geneva Havana Istanbul Kyoto Lagos Milan Naples Oxford Prague Seoul".split()


class Question(NamedTuple):
    depth: float
    cue: list[int]
    answer: list[int]
    distance: int  # from the last token of the hidden answer to the last token of the cue


class Haystack(NamedTuple):
    ids: list[int]
    control: list[int]  # the same with prose in place of the needles, for every fourth sample; else empty
    questions: list[Question]


def build_haystacks(
    tokenizer: Any,
    text: list[int],
    length: int,
    count: int,
    seed: int,
    stem: str = STEM,
    depths: tuple[float, ...] = DEPTHS,
) -> list[Haystack]:
    """`count` questions for each depth. With its longest question and answer, a haystack has `length` tokens.

    One haystack holds a needle at every depth, so that they share a prefix and distract each other. If that would
    crowd it, each gets its own. If even one does not fit, there are none.
    """
    opening = Frame.plain(tokenizer).opening
    haystacks = []
    for index in range(count):
        rng = random.Random(f"needle {seed} {length} {index}")
        first = rng.randrange(len(text))
        prose = [text[(first + i) % len(text)] for i in range(length)]
        facts = [
            (depth, encode(tokenizer, stem.format(place)), encode(tokenizer, f" {rng.randrange(10**4, 10**5)}"))
            for depth, place in zip(depths, rng.sample(PLACES, len(depths)), strict=True)
        ]
        crowded = sum(len(cue + answer) + 1 for _, cue, answer in facts) > length // 2
        for group in [[fact] for fact in facts] if crowded else [facts]:
            needles = [cue + answer + encode(tokenizer, ".") for _, cue, answer in group]
            size = length - len(opening) - max(len(cue + answer) for _, cue, answer in group)
            filler = size - sum(map(len, needles))
            if filler < 0:
                return []
            places = [(round(fact[0] * filler), needle) for fact, needle in zip(group, needles, strict=True)]
            body, starts = insert(prose[:filler], places)
            blanks = [(at, prose[filler : filler + len(needle)]) for at, needle in places]
            questions = [
                Question(depth, cue, answer, size - start - len(answer))
                for (depth, cue, answer), start in zip(group, starts, strict=True)
            ]
            control = [] if index % CONTROL_EVERY else opening + insert(prose[:filler], blanks)[0]
            haystacks.append(Haystack(opening + body, control, questions))
    return haystacks


@torch.no_grad()
def ask(model: Any, ids: list[int], questions: list[Question]) -> list[dict[str, Any]]:
    """Read the text once, then score each answer: whether greedy decoding would give it, and its log-probability."""
    cache = model(torch.tensor([ids], device=model.device), use_cache=True, logits_to_keep=1)[CACHE]
    cache.activate_past_recording()
    records = []
    for depth, cue, answer, distance in questions:
        tokens = torch.tensor([cue + answer], device=model.device)
        logits = model(tokens[:, :-1], logits_to_keep=len(answer), **{CACHE: cache}).logits[0].float()
        cache.crop(1 - tokens.shape[1])
        gold = tokens[0, len(cue) :]
        correct = bool((logits.argmax(-1) == gold).all())
        log_prob = logits.log_softmax(-1).gather(1, gold[:, None]).sum().item()
        records.append({"depth": depth, "distance": distance, "correct": correct, "log_prob": round(log_prob, 4)})
    return records
