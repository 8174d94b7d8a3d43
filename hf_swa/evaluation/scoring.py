"""Scoring questions, with every shared prefix read once and logits only for the answers."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from ..data.haystack import Question
from .reading import Reader

WORTH_A_CALL = 32  # fewer shared tokens are cheaper to read again
MARKS = ("**", "*", "`", '"')
Read = Callable[[list[int]], Tensor]


def answer_logits(reader: Reader, questions: list[Question]) -> Iterator[tuple[int, Tensor]]:
    """(index, the logits that predict its answer's tokens) for each question."""
    return ((index, read(questions[index].answer)) for index, read in _answer_readers(reader, questions))


def _answer_readers(reader: Reader, questions: list[Question]) -> Iterator[tuple[int, Read]]:
    """(index, what gives the logits of any answer to it) for each question, by a walk of their prefix tree."""
    pending = [(reader.fork(), 0, list(range(len(questions))))] if questions else []
    while pending:
        reader, done, group = pending.pop()
        prompts = [questions[index].prompt for index in group]
        shared = min(len(os.path.commonprefix(prompts)), min(map(len, prompts)) - 1)
        if len(group) > 1 and shared - done >= WORTH_A_CALL:
            reader.read(prompts[0][done:shared], 0)
            done = shared
        branches: dict[int, list[int]] = {}
        for index, prompt in zip(group, prompts, strict=True):
            branches.setdefault(prompt[shared] if shared < len(prompt) - 1 else -1 - index, []).append(index)
        for branch in sorted(branches.values(), key=len, reverse=True):
            if len(branch) > 1:
                pending.append((reader.fork(), done, branch))
            else:
                yield branch[0], _answer_reader(reader, questions[branch[0]].prompt[done:])


def _answer_reader(reader: Reader, unread: list[int]) -> Read:
    if len(unread) > 8 * WORTH_A_CALL:  # in case a second form of the answer is tried
        (reader := reader.fork()).read(unread[:-1], 0)
        unread = unread[-1:]

    def read(answer: list[int]) -> Tensor:
        logits = reader.fork().read((unread + answer)[:-1], len(answer))
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are NaN; try --dtype float32")
        return logits

    return read


def _greedy_start(question: Question, logits: Tensor, tokenizer: Any) -> str:
    """What the model says, up to where it first leaves the answer."""
    top = logits.argmax(-1).tolist()
    return tokenizer.decode(top[: len(os.path.commonprefix([top, question.answer])) + 1]).strip()


def grade(question: Question, logits: Tensor, tokenizer: Any) -> list[dict[str, Any]]:
    """A record for each depth in the answer. An item is right if greedy decoding would give all its tokens."""
    logits, gold = logits.to("cpu", torch.float32, copy=True), torch.tensor(question.answer)
    if question.kind == "refusal":
        return [{"invented": _greedy_start(question, logits, tokenizer).lstrip("".join(MARKS))[:1].isdigit()}]
    for place, token in question.rivals:
        logits[place, token] = -torch.inf
    hits = (logits.argmax(-1) == gold).tolist()
    log_probs = logits.log_softmax(-1).gather(1, gold[:, None])[:, 0].tolist()
    records = []
    for depth, group in itertools.groupby(question.items, lambda item: item.depth):
        items = list(group)
        records.append(
            {
                "depth": depth,
                "distance": max(item.distance for item in items),
                "correct": round(float(mean(all(hits[at] for at in item.tokens) for item in items)), 4),
                "log_prob": round(sum(log_probs[at] for item in items for at in item.tokens), 4),
            }
        )
    return records


def _grade_as_written(question: Question, read: Read, tokenizer: Any, limit: float) -> list[dict[str, Any]]:
    """If the model opens its answer with a mark, as for bold, the answer is graded in that form."""
    logits = read(question.answer)
    start = _greedy_start(question, logits, tokenizer)
    marks = [mark for mark in MARKS if start and mark.startswith(start)]
    styles = itertools.product(marks, (True, False) if len(question.items) > 1 else (True,))
    forms = [question.marked(tokenizer, mark, each) for mark, each in styles]
    graded = [
        grade(form, read(form.answer), tokenizer) for form in forms if len(form.prompt + form.answer) <= limit + 1
    ]
    keys = ("invented", "correct", "log_prob")
    return max(
        graded or [grade(question, logits, tokenizer)],
        key=lambda records: [sum(record.get(key, 0) for record in records) for key in keys],
    )


def score(
    reader: Reader, tokenizer: Any, questions: list[Question], limit: float = math.inf
) -> list[tuple[str, dict[str, Any]]]:
    """(kind, record), in the questions' order. The model can read at most `limit` tokens."""
    graded = {}
    for index, read in _answer_readers(reader, questions):
        graded[index] = _grade_as_written(questions[index], read, tokenizer, limit)
        del read  # and with it a cache, before the next is filled
    return [(question.kind, record) for index, question in enumerate(questions) for record in graded[index]]
