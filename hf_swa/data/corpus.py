"""Documents as tokens, in a part to learn from and a part to evaluate on."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..console import say
from ..errors import InputError
from . import conversations
from .files import Data
from .layouts import BESIDE, COLUMNS, Item, Unusable, item_of
from .prompts import encode, has_chat_format
from .seen import Seen, requests
from .split import split
from .tally import Tally, counted

MIN_TOKENS, MAX_TOKENS = 2**20, 2**29  # to train on: at least this many if there are, and never more
HELD_OUT = 2**18
PIECE = 100_000  # characters tokenised at once
MOST_UNUSABLE = 10_000  # more rows than this, and than are usable, end the reading at once


class Document(NamedTuple):
    ids: np.ndarray
    replies: np.ndarray | None = None  # for a conversation: the tokens that the assistant wrote


class Corpus(NamedTuple):
    train: list[Document]
    held_out: list[Document]
    requests: tuple[int, ...] = ()  # those in the documents to train on, as `Seen` records them

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in self.held_out + self.train:
            digest.update(document.ids.tobytes() + b"end.")
        return digest.hexdigest()

    def seen(self) -> Seen:
        """The record of what is offered for training."""
        return Seen.of(document.ids for document in self.train) | Seen(np.array(self.requests, np.uint64))

    def without(self, seen: Seen) -> "Corpus":
        """With the passages in `seen` taken out of the held-out text."""
        kept = [Document(rest) for ids, _ in self.held_out if len(rest := ids[~seen.covers(ids)])]
        if lost := _tokens(self.held_out) - _tokens(kept):
            say(f"Left out {lost:,} of {_tokens(self.held_out):,} held-out tokens, which repeat text used in training.")
        return self._replace(held_out=kept) if lost else self


def _tokens(documents: list[Document]) -> int:
    return sum(len(document.ids) for document in documents)


def prose(documents: list[Document], tokenizer: Any) -> np.ndarray:
    """The documents as one running text without special tokens, to hide facts in."""
    gap = np.array(encode(tokenizer, "\n\n"), dtype=np.int32)
    text = np.concatenate([gap[:0], *(part for document in documents for part in (document.ids, gap))])
    return text[~np.isin(text, list(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}))]


def read_corpus(
    data: Data, tokenizer: Any, unaffected: int, tokens: int, evaluates: bool, chat: bool = False
) -> Corpus:
    """Read about `tokens` tokens to train on, and print what was read.

    `unaffected` is window + sinks. `evaluates` insists on enough to hold out, and `chat` on conversations.
    """
    budget, reading = min(max(tokens, MIN_TOKENS), MAX_TOKENS), Reading(data, tokenizer, chat)
    held_items, train_items = split(reading.items(8 * (budget + MIN_TOKENS)), reading.tally)
    asked: list[int] = []

    def noted(item: Item) -> Item:
        asked.extend(requests(item))
        return item

    held_out, train = reading.documents(held_items, HELD_OUT), reading.documents(map(noted, train_items), budget)
    reading.check_usable(0)
    every, tally = held_out + train, reading.tally
    if not every:
        raise InputError(f"{data.name} is empty: it holds no text{tally.details()}")
    if chat and all(document.replies is None for document in train):
        raise InputError(f"the chat objective needs a column of messages, and {data.name} holds plain text")
    if (longest := max(len(document.ids) for document in every)) <= unaffected:
        raise InputError(
            f"every sample in {data.name} is shorter than the window (the longest has {longest} tokens, and window + "
            f"sinks is {unaffected}), so there is nothing to learn or measure"
        )
    if evaluates and (total := _tokens(every)) < (needed := 4 * (unaffected + 2)):
        raise InputError(f"{data.name} has only {total} tokens; holding a quarter out for evaluation takes {needed}")
    if not train or (evaluates and not held_out):
        raise InputError(f"{data.name} has too few different conversations to hold some out for evaluation")
    stopped = "\n  The rest is left out: this run can use no more." * (_tokens(train) >= budget)
    parts = f"\n  To train on: {_about(train)}\n  Held out: {_about(held_out)}"
    say(f"{tally.heading(data.name)}.{parts}{tally.details()}{stopped}")
    return Corpus(train, held_out, tuple(asked))


def documents_in_order(data: Data, tokenizer: Any, tokens: int, chat: bool) -> list[Document]:
    """The first `tokens` tokens, before any split. Output folders of format 1 identify their data by these."""
    reading = Reading(data, tokenizer, chat)
    return reading.documents(reading.items(8 * tokens), tokens)


def _about(documents: list[Document]) -> str:
    chats = sum(document.replies is not None for document in documents)
    kinds = [counted(n, noun) for n, noun in ((len(documents) - chats, "text"), (chats, "conversation")) if n]
    return f"{' and '.join(kinds)}, {counted(_tokens(documents), 'token')}" if kinds else "nothing"


class Reading:
    """Turns rows into documents, and counts those that it cannot."""

    def __init__(self, data: Data, tokenizer: Any, chat: bool, needs_replies: bool = True) -> None:
        self.data, self.tokenizer, self.chat, self.needs_replies = data, tokenizer, chat, needs_replies
        self.tally, self.empty, self.unusable = Tally(), 0, 0

    def items(self, max_characters: int) -> Iterator[Item]:
        for row in self.data.rows([self.data.column] if self.data.column else COLUMNS, max_characters, self.tally):
            try:
                if item := item_of(row, self.data.column, self.chat, self.needs_replies):
                    self._count_unread(item)
                    yield item
                else:
                    self.empty += 1
                    self.tally.note("row", "left out: empty", row.where)
            except Unusable as reason:
                self.leave_out(row.where, reason)

    def _count_unread(self, item: Item) -> None:
        known = [name for name in item.unread if name.strip().lower() in COLUMNS + BESIDE]
        for name in known:
            self.tally.note("row", f"used without the column {name!r}", item.where)
        if others := [name for name in item.unread if name not in known]:
            self.tally.note("row", "with other columns, which are not read", f"{item.where}: {', '.join(others[:20])}")

    def documents(self, items: Iterable[Item], budget: int) -> list[Document]:
        """Up to `budget` tokens, cutting a text but not a conversation."""
        documents, start = [], iter(items)
        for item in start:
            try:
                documents.append(self._document(item, budget))
            except Unusable as reason:
                self.leave_out(item.where, reason)
            else:
                if (budget := budget - len(documents[-1].ids)) <= 0:
                    break
        for item in start if isinstance(items, list) else ():
            self.tally.note("row", "held out, and more than the evaluation can use", item.where)
        return [document for document in documents if len(document.ids)]

    def _document(self, item: Item, most: int) -> Document:
        if item.messages and has_chat_format(self.tokenizer):
            return Document(*conversations.tokenize(item, self.tokenizer, self.chat, self.tally))
        if item.messages and (self.chat or not item.is_pair):
            raise Unusable("chat messages, and this model's tokenizer has no chat template")
        conversations.count_hidden(item, self.tally, lambda name, _: name == "tool_calls")
        if item.tools:
            self.tally.note("row", "used without its tools, since there is no chat template", item.where)
        pieces = (encode(self.tokenizer, item.text[at : at + PIECE], not at) for at in range(0, len(item.text), PIECE))
        return Document(np.fromiter(itertools.islice(itertools.chain.from_iterable(pieces), most), np.int32))

    def leave_out(self, where: str, reason: Unusable) -> None:
        self.unusable += 1
        self.tally.note("row", f"left out: {reason.args[0]}", ", ".join([where, *reason.args[1:]]))
        self.check_usable(MOST_UNUSABLE)

    def check_usable(self, allowed: int) -> None:
        if self.unusable > max(allowed, self.tally.rows - self.empty - self.unusable):
            raise InputError(f"most rows of {self.data.name} cannot be used:{self.tally.details()}")
