"""The user's own prompts as tokens, without those that a model was trained on."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..console import say
from ..errors import InputError
from . import conversations
from .corpus import Reading
from .files import Data
from .layouts import Item, Unusable
from .prompts import Frame, encode, has_chat_format
from .seen import SPAN, Seen, requests
from .tally import counted

MOST_ROWS = 100_000
SPARE = 4  # times as many rows are drawn as are wanted, since some turn out to be too long
TRAINED = "left out: used in training"


class Prompt(NamedTuple):
    where: str
    ids: list[int]  # up to where the reply begins
    reply: list[int]  # the one that the file gives, if any
    room: int  # the most tokens of a reply that a model writes

    @property
    def most_tokens(self) -> int:
        return len(self.ids) + (len(self.reply) or self.room)


class Limits(NamedTuple):
    context: int
    new_tokens: int
    prompts: int


def read_prompts(data: Data, tokenizer: Any, chat: bool, limits: Limits, seen: Seen, seed: int) -> list[Prompt]:
    """In the file's order; a random choice if there are too many. With `chat`, a plain text is a user's turn."""
    reading, rng = Reading(data, tokenizer, chat=True, needs_replies=False), random.Random(seed)
    tally, longest = reading.tally, 64 * limits.context  # characters; no tokenizer packs more into the context

    def unseen(items: Iterator[Item]) -> Iterator[tuple[float, int, Item]]:
        for index, item in enumerate(items):
            if any(seen.has(requests(form)[-1:]) for form in (item, item._replace(messages=None))):
                tally.note("row", TRAINED, item.where)
            elif len(item.text) > longest:
                tally.note("row", "left out: longer than the context", item.where)
            else:
                yield rng.random(), index, item

    drawn = heapq.nsmallest(SPARE * limits.prompts, unseen(itertools.islice(reading.items(2 * longest), MOST_ROWS)))
    found: dict[int, Prompt] = {}
    for (_, index, item), is_copy in zip(drawn, _copies([item for *_, item in drawn], tokenizer, seen), strict=True):
        if len(found) == limits.prompts:
            break
        try:
            ids, reply, whole = _tokens(item, reading, chat)
        except Unusable as reason:
            reading.leave_out(item.where, reason)
            continue
        if is_copy or seen.has(Seen.of([whole]).hashes):
            tally.note("row", TRAINED, item.where)
        elif len(ids) + (len(reply) or 1) > limits.context:
            tally.note("row", "left out: longer than the context", item.where)
        else:
            found[index] = Prompt(item.where, ids, reply, min(limits.new_tokens, limits.context - len(ids)))
    reading.check_usable(0)
    if not (prompts := [found[index] for index in sorted(found)]):
        raise InputError(f"{data.name} holds no prompt that can be scored{tally.details()}")
    sizes, given = [len(prompt.ids) for prompt in prompts], sum(bool(prompt.reply) for prompt in prompts)
    rest = "\n  They are a random choice; --max-prompts takes more." * (len(prompts) == limits.prompts < len(drawn))
    about = f"{counted(len(prompts), 'prompt')} of {min(sizes):,} to {max(sizes):,} tokens, {given:,} with a reply"
    say(f"{tally.heading(data.name)}: {about}.{tally.details()}{rest}")
    return prompts


def _tokens(item: Item, reading: Reading, chat: bool) -> tuple[list[int], list[int], np.ndarray]:
    """Of the prompt, of its reply, and of the row as a document to train on."""
    tokenizer, messages = reading.tokenizer, item.messages or [{"role": "user", "content": item.text}]
    has_reply = messages[-1]["role"] == "assistant"
    if has_reply and not (messages[-1]["content"] or messages[-1].get("tool_calls")):
        messages, has_reply = messages[:-1], False
    if len(messages) <= has_reply:
        raise Unusable("a reply with no prompt")
    is_plain = item.is_pair or not item.messages
    if has_chat_format(tokenizer) and (chat or not is_plain):
        ids, reply, whole = conversations.at_reply(item._replace(messages=messages), tokenizer, reading.tally)
        return ids, reply, whole if item.messages else np.array(encode(tokenizer, item.text, opens=True))
    if not is_plain:
        raise Unusable("chat messages, and this model's tokenizer has no chat template")
    text = "\n\n".join(message["content"] for message in messages[: len(messages) - has_reply])
    ids = Frame.plain(tokenizer).opening + encode(tokenizer, text + "\n\n" * has_reply, opens=True)
    reply = encode(tokenizer, messages[-1]["content"]) if has_reply else []
    return ids, reply, np.array(encode(tokenizer, item.text, opens=True))


def _copies(items: list[Item], tokenizer: Any, seen: Seen) -> list[bool]:
    """Whether trained passages make up most of a row. One that several rows share is a template, and does not count."""
    if not len(seen.hashes):
        return [False] * len(items)
    texts = {item.text: np.array(encode(tokenizer, item.text, opens=True)) for item in items}
    blocks = {text: seen.blocks_in(ids) for text, ids in texts.items()}
    counts = Counter(itertools.chain.from_iterable(blocks.values()))
    return [2 * SPAN * sum(counts[block] == 1 for block in blocks[item.text]) > len(texts[item.text]) for item in items]
