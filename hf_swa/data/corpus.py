"""Documents as tokens, in a part to learn from and a part to evaluate on."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ..errors import InputError
from .files import Data, Item
from .prompts import MARK, encode

MIN_TOKENS, MAX_TOKENS = 2**20, 2**29  # read at least this many if there are, and never more
HELD_OUT = MIN_TOKENS // 4
PIECE = 100_000  # characters tokenised at once


class Document(NamedTuple):
    ids: np.ndarray
    replies: np.ndarray | None = None  # for a conversation: the tokens that the assistant wrote


class Corpus(NamedTuple):
    train: list[Document]
    held_out: list[Document]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in self.held_out + self.train:
            digest.update(document.ids.tobytes() + b"end.")
        return digest.hexdigest()


def prose(documents: list[Document], tokenizer: Any) -> np.ndarray:
    """The documents as one running text without special tokens, to hide facts in."""
    gap = np.array(encode(tokenizer, "\n\n"), dtype=np.int32)
    text = np.concatenate([part for document in documents for part in (document.ids, gap)])
    return text[~np.isin(text, list(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}))]


def read_corpus(data: Data, tokenizer: Any, unaffected: int, tokens: int, hold_out: bool, chat: bool = False) -> Corpus:
    """Read about `tokens` tokens. `unaffected` is window + sinks; `chat` insists on conversations."""
    budget = min(max(tokens + HELD_OUT, MIN_TOKENS), MAX_TOKENS)
    documents, total = [], 0
    for item in data.items(8 * budget, ("messages", "text") if chat else ("text", "messages")):
        if chat and isinstance(item, str) and item.strip():
            raise InputError(f"the chat objective needs a column of messages, and {data.name} holds plain text")
        if document := _tokenize(item, tokenizer, budget - total):
            documents.append(document)
            if (total := total + len(document.ids)) >= budget:
                break
    if not documents:
        raise InputError(f"{data.name} is empty: it holds no text")
    if (longest := max(len(document.ids) for document in documents)) <= unaffected:
        raise InputError(
            f"every sample in {data.name} is shorter than the window (the longest has {longest} tokens, and window + "
            f"sinks is {unaffected}), so there is nothing to learn or measure"
        )
    if not hold_out:
        return Corpus(documents, [])
    if total < (needed := 4 * (unaffected + 2)):
        raise InputError(f"{data.name} has only {total} tokens; holding a quarter out for evaluation takes {needed}")
    return _split(documents, min(total // 4, HELD_OUT), data.name)


def _split(documents: list[Document], count: int, name: str) -> Corpus:
    """Hold out the first `count` tokens, cutting a text but not a conversation."""
    ends = np.cumsum([len(document.ids) for document in documents])
    last = int(np.searchsorted(ends, count))
    held_out, train, (ids, replies) = documents[: last + 1], documents[last + 1 :], documents[last]
    if replies is None and (extra := ends[last] - count):
        held_out[-1], train = Document(ids[:-extra]), [Document(ids[-extra:]), *train]
    if not train:
        raise InputError(f"{name} has too few conversations to hold some out for evaluation")
    return Corpus(train, held_out)


def _tokenize(item: Item, tokenizer: Any, most: int) -> Document | None:
    if not isinstance(item, str):
        return _conversation(item, tokenizer)
    text = item.replace("\r\n", "\n").strip()

    def tokens() -> Iterator[int]:
        for at in range(0, len(text), PIECE):
            yield from encode(tokenizer, text[at : at + PIECE])

    return Document(np.fromiter(itertools.islice(tokens(), most), np.int32)) if text else None


def _conversation(messages: list[dict[str, Any]], tokenizer: Any) -> Document:
    """Few chat templates say which tokens are replies, so mark the end of each and match it backwards from there."""
    if not tokenizer.chat_template:
        raise InputError("the data holds chat messages, and this model's tokenizer has no chat template")
    turns = [
        (m["role"].strip().lower(), m["content"].replace("\r\n", "\n").replace(MARK, "").strip()) for m in messages
    ]
    marked = [{"role": role, "content": content + MARK * (role == "assistant")} for role, content in turns]
    try:
        parts = tokenizer.apply_chat_template(marked, tokenize=False).split(MARK)
    except jinja2.TemplateError as error:
        raise InputError(f"the chat template refuses a conversation in the data: {error}") from error
    encoded = tokenizer("".join(parts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, stops) = np.array(encoded.input_ids, dtype=np.int32), np.array(encoded.offset_mapping).T
    replies, end = np.zeros(len(ids), dtype=bool), 0
    for part, reply in zip(parts[:-1], [content for role, content in turns if role == "assistant"], strict=True):
        end += len(part)
        start = end - len(os.path.commonprefix([part[::-1], reply[::-1]]))
        replies |= (stops > start) & (starts < end)
        after = (starts >= end).nonzero()[0][:2]  # up to the token that ends the turn
        closing = [index for index in after if int(ids[index]) in tokenizer.added_tokens_decoder]
        replies[after[after <= closing[0]] if closing else after[:1]] = True
    return Document(ids, replies)
