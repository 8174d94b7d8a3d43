"""Scoring questions, with every shared prefix read once and logits only for the answers."""

import itertools
import os
from collections.abc import Iterator
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from ..data.haystack import Question
from .reading import Reader

WORTH_A_CALL = 32  # fewer shared tokens are cheaper to read again


def answer_logits(reader: Reader, questions: list[Question]) -> Iterator[tuple[int, Tensor]]:
    """(index, the logits that predict its answer's tokens) for each question, by a walk of their prefix tree."""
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
                _, prompt, answer, *_ = questions[branch[0]]
                yield branch[0], reader.fork().read((prompt + answer)[done:-1], len(answer))


def grade(question: Question, logits: Tensor, tokenizer: Any) -> list[dict[str, Any]]:
    """A record for each depth in the answer. An item is right if greedy decoding would give all its tokens."""
    logits, gold = logits.to("cpu", torch.float32, copy=True), torch.tensor(question.answer)
    if question.kind == "refusal":
        top = logits.argmax(-1).tolist()
        said = top[: len(os.path.commonprefix([top, question.answer])) + 1]
        return [{"invented": tokenizer.decode(said).strip()[:1].isdigit()}]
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


def score(reader: Reader, tokenizer: Any, questions: list[Question]) -> list[tuple[str, dict[str, Any]]]:
    """(kind, record), in the questions' order."""
    graded = {}
    for index, logits in answer_logits(reader, questions):
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are NaN; try --dtype float32")
        graded[index] = grade(questions[index], logits, tokenizer)
    return [(question.kind, record) for index, question in enumerate(questions) for record in graded[index]]
