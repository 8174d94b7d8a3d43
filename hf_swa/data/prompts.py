"""Turning pieces of text into token ids, so that lengths and places are exact."""

from typing import Any, NamedTuple

MARK = "\ue000"  # a private-use character, which no template contains


def encode(tokenizer: Any, text: str) -> list[int]:
    """Plain text: nothing is added, and text that spells a special token stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


class Sample(NamedTuple):
    """One row of training or calibration. The flags mark tokens by the token that they predict."""

    input_ids: list[int]
    position_ids: list[int]
    scored: list[bool]  # counts in the loss
    retrieved: list[bool]  # has to be fetched from beyond the window, and counts in a loss of its own


class Frame(NamedTuple):
    """The tokens around a prompt."""

    opening: list[int]
    closing: list[int]

    @classmethod
    def plain(cls, tokenizer: Any) -> "Frame":
        """A BOS token, if the tokenizer adds one."""
        first = tokenizer("a").input_ids[:1]
        return cls(first if first == [tokenizer.bos_token_id] else [], [])

    @classmethod
    def chat(cls, tokenizer: Any) -> "Frame":
        """One user turn, up to where the reply begins."""
        messages = [{"role": "user", "content": MARK}]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return cls(*(tokenizer(part, add_special_tokens=False).input_ids for part in text.split(MARK, 1)))


def insert(filler: list[int], pieces: list[tuple[int, list[int]]]) -> tuple[list[int], list[int]]:
    """Put each piece before its offset in the filler. Returns the tokens and where each piece starts in them."""
    ids: list[int] = []
    starts, used = [0] * len(pieces), 0
    for index in sorted(range(len(pieces)), key=lambda i: pieces[i][0]):
        offset, piece = pieces[index]
        ids += filler[used:offset]
        starts[index], used = len(ids), offset
        ids += piece
    return ids + filler[used:], starts
