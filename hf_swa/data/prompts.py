"""Turning pieces of text into token ids, so that lengths and places are exact."""

import datetime
import functools
import os
from typing import Any, NamedTuple

MARK = "\ue000"  # a private-use character, which no template contains and no token joins
DATE = datetime.datetime(2025, 1, 1)
_DATE_CODES = {f"%{code}": DATE.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMprRSTuUVwWxXyYfzZ"}
_DATE_CODES |= {f"%-{code}": str(int(DATE.strftime(f"%{code}"))) for code in "deHIjmMS"}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{{ '' if loop.first else '%' }}{{ part"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE_CODES.items())
    + " }}{% endfor %}{% endmacro %}\n"
)


def encode(tokenizer: Any, text: str, opens: bool = False) -> list[int]:
    """Plain text, as it is tokenised within a longer one unless it `opens` a document.

    Nothing is added, and text that spells a special token stays text.
    """
    if opens or not (anchor := _anchor(tokenizer)):
        return _as_is(tokenizer, text)
    return _as_is(tokenizer, MARK + text)[len(anchor) :]


def is_mistral_common(tokenizer: Any) -> bool:
    """That back end has code in place of a chat template, and never reads special tokens from text."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def has_chat_format(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) or is_mistral_common(tokenizer)


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> list[int]:
    """Up to the end of the assistant's last message, or else up to where its reply begins."""
    replied = messages[-1]["role"] == "assistant"
    if not is_mistral_common(tokenizer):
        text = render(tokenizer, messages, tools, add_generation_prompt=not replied, enable_thinking=False)
        return tokenizer(text, add_special_tokens=False).input_ids
    ids = tokenizer.apply_chat_template(messages, tools=tools, continue_final_message=replied, return_dict=False)
    return ids + [tokenizer.eos_token_id] * replied


def _as_is(tokenizer: Any, text: str) -> list[int]:
    options = {} if is_mistral_common(tokenizer) else {"split_special_tokens": True}
    return tokenizer(text, add_special_tokens=False, verbose=False, **options).input_ids


@functools.lru_cache(4)
def _anchor(tokenizer: Any) -> list[int]:
    """For a tokenizer that puts a space before every text, the tokens of a mark that takes that space."""
    anchor, both = _as_is(tokenizer, MARK), _as_is(tokenizer, f"{MARK}a")
    return anchor if both[: len(anchor)] == anchor and both[len(anchor) :] != _as_is(tokenizer, "a") else []


def undated_template(tokenizer: Any, tools: list[Any] | None = None) -> str:
    """Some templates print today's date, and the same command must read the same tokens on any day.

    Transformers lets no function be passed to a template, so a macro takes the place of its `strftime_now`.
    """
    template = tokenizer.get_chat_template(tools=tools)
    return _FIXED_DATE + template if "strftime_now" in template else template


def render(tokenizer: Any, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
    template = undated_template(tokenizer, tools)
    return tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options)


def is_chat_model(tokenizer: Any) -> bool:
    """Qwen's base models come with a chat template too, but do not stop at the token that ends its turns.

    mistral_common formats chats for base models too, so it says nothing.
    """
    if not tokenizer.chat_template:
        return False
    return "<|im_end|>" not in tokenizer.get_chat_template() or tokenizer.eos_token != "<|endoftext|>"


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
    lead: str = ""  # what a reply begins with, before its first word

    @classmethod
    def plain(cls, tokenizer: Any) -> "Frame":
        """A BOS token, if the tokenizer adds one."""
        first = tokenizer("a").input_ids[:1]
        return cls(first if first == [tokenizer.bos_token_id] else [], [])

    @classmethod
    def chat(cls, tokenizer: Any) -> "Frame":
        """One user turn, up to where the reply begins."""

        def tokens(*texts: str) -> list[int]:
            turns = zip(("user", "assistant"), texts, strict=False)
            return chat_ids(tokenizer, [{"role": role, "content": text} for role, text in turns])

        one, other = tokens("1"), tokens("2")
        opening, closing = os.path.commonprefix([one, other]), os.path.commonprefix([one[::-1], other[::-1]])
        spaced = one + encode(tokenizer, " The")
        return cls(list(opening), list(closing)[::-1], " " * (tokens("1", "The")[: len(spaced)] == spaced))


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
