"""A conversation as tokens under the model's chat template, and which of them the assistant wrote."""

import copy
import re
from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np

from .layouts import LABELS, REASONING, Item, Message, Unusable, as_json
from .prompts import MARK, chat_ids, is_mistral_common, render
from .tally import Tally

_MISTRAL_FIELDS = ("role", "content", "tool_calls", REASONING[0], *LABELS)


def count_hidden(item: Item, tally: Tally, is_shown: Callable[[str, Any], bool]) -> None:
    """Count a row whose messages have fields, such as their thinking, that never reach the tokens."""
    fields = (pair for message in item.messages or [] for pair in message.items())
    if hidden := {name for name, x in fields if name not in ("role", "content", *LABELS) and not is_shown(name, x)}:
        where = f"{item.where}: {', '.join(sorted(hidden)[:20])}"
        tally.note("row", "with fields of a message that are not shown to the model", where)


def _reads(template: str, field: str) -> bool:
    return bool(re.search(rf"""[.'"]{re.escape(field)}\b""", template))


def at_reply(item: Item, tokenizer: Any, tally: Tally) -> tuple[list[int], list[int], np.ndarray]:
    """The tokens up to where the last reply begins; those of that reply, if it ends the conversation; and all."""
    messages = item.messages or []
    if messages[-1]["role"] == "assistant":
        ids, flags = tokenize(item, tokenizer, True, tally)
        edges = np.diff(flags, prepend=False, append=False).nonzero()[0]
        if not len(edges) or not edges[-2]:
            raise Unusable("a reply that the chat template does not show after its prompt")
        return ids[: edges[-2]].tolist(), ids[edges[-2] : edges[-1]].tolist(), ids
    whole = tokenize(item, tokenizer, False, tally)[0]
    if is_mistral_common(tokenizer):
        return whole.tolist(), [], whole
    return chat_ids(tokenizer, *_with_tools_shown(item, tokenizer, Tally())), [], whole


def tokenize(item: Item, tokenizer: Any, marks_replies: bool, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and a flag for each. Without `marks_replies`, which takes longer, no flag is set."""
    if is_mistral_common(tokenizer):
        count_hidden(item, tally, lambda name, _: name in _MISTRAL_FIELDS)
        return _with_mistral_common(item, tokenizer)
    try:
        messages, tools = _with_tools_shown(item, tokenizer, tally)
        template = tokenizer.get_chat_template(tools=item.tools)
        names = [name for name in REASONING if _reads(template, name)]  # templates differ in what they call it
        messages = [m | dict.fromkeys(names, m[REASONING[0]]) if REASONING[0] in m else m for m in messages]
        text = render(tokenizer, messages, tools=tools)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and marks_replies]
        blank = {"role": "assistant", "content": MARK}
        probes = (render(tokenizer, [*messages[:at], blank, *messages[at + 1 :]], tools=tools) for at in turns)
        spans = [_difference(text, probe) for probe in probes]
    except (jinja2.TemplateError, TypeError) as error:
        raise Unusable("refused by the chat template", str(error)) from error
    if any(message["content"][-20:].rpartition("think>")[2].strip() not in text for message in messages):
        tally.note("row", "with a message that the chat template does not show", item.where)

    def is_shown(name: str, value: Any) -> bool:
        if name == REASONING[0]:
            return value[-20:] in text
        return name == "tool_calls" or _reads(template, name)

    count_hidden(item, tally, is_shown)
    if marks_replies and not spans:
        tally.note("row", "with no reply to learn from", item.where)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, stops) = np.array(encoded.input_ids, dtype=np.int32), np.reshape(encoded.offset_mapping, (-1, 2)).T
    replies, added = np.zeros(len(ids), dtype=bool), tokenizer.added_tokens_decoder if spans else {}
    for start, end in spans:
        replies |= (stops > start) & (starts < end)
        after = (starts >= end).nonzero()[0][:2]  # up to the token that ends the turn
        closing = [index for index in after if int(ids[index]) in added]
        replies[after[after <= closing[0]] if closing else after[:1]] = True
    return ids, replies


def _with_mistral_common(item: Item, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """A reply runs from the end of an instruction or of a tool's results to the next EOS token."""
    messages = [{key: x for key, x in message.items() if key in _MISTRAL_FIELDS} for message in item.messages or []]
    try:
        ids = np.array(chat_ids(tokenizer, copy.deepcopy(messages), item.tools), dtype=np.int32)
    except Exception as error:  # mistral_common's own, and pydantic's
        raise Unusable("refused by the chat template", str(error)) from error
    openers = np.isin(ids, tokenizer.convert_tokens_to_ids(["[/INST]", "[/TOOL_RESULTS]"])).nonzero()[0]
    replies = np.zeros(len(ids), dtype=bool)
    for end in (ids == tokenizer.eos_token_id).nonzero()[0]:
        replies[openers[openers < end].max(initial=0) + 1 : end + 1] = True
    return ids, replies


def _difference(text: str, other: str) -> tuple[int, int]:
    """Few chat templates say which part is a reply, so see what changes when that reply does."""
    a, b = (np.frombuffer(x.encode("utf-32-le"), np.uint32) for x in (text, other))
    size = min(len(a), len(b))
    start, back = (int(np.append(x[:size] != y[:size], True).argmax()) for x, y in ((a, b), (a[::-1], b[::-1])))
    return start, len(a) - min(back, size - start)


def _with_tools_shown(item: Item, tokenizer: Any, tally: Tally) -> tuple[list[Message], list[Any] | None]:
    """Under a template that knows no tools, they and their calls go into the messages as JSON."""
    messages, tools, template = item.messages or [], item.tools, tokenizer.get_chat_template(tools=item.tools)
    if "tool_calls" not in template and any("tool_calls" in m or m["role"] == "tool" for m in messages):
        tally.note(
            "row", "with tool calls as JSON in the text, since the chat template has no place for them", item.where
        )
        messages = [
            {
                **{key: value for key, value in m.items() if key != "tool_calls"},
                "role": "user" if m["role"] == "tool" else m["role"],
                "content": "\n".join(
                    [m["content"], *(as_json(x["function"]) for x in m.get("tool_calls", []))]
                ).strip(),
            }
            for m in messages
        ]
    if tools and "tools" not in template:
        tally.note("row", "with tools as JSON in the text, since the chat template has no place for them", item.where)
        first = messages[0] | {"content": f"{as_json(tools)}\n\n{messages[0]['content']}".strip()}
        messages, tools = [first, *messages[1:]], None
    return messages, tools
