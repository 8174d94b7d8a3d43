"""From a row in one of the usual layouts to a text or a conversation."""

import ast
import contextlib
import json
from typing import Any, NamedTuple

from .files import Row, is_blank
from .prompts import MARK

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS, REPLIES = ("prompt", "instruction"), ("completion", "output", "response")
COLUMNS = ("text", *MESSAGES, *PROMPTS, *REPLIES)
ROLES = {
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "function": "tool", "developer": "system"},
}
MOST_MESSAGES = 2000
Message = dict[str, Any]


class Unusable(Exception):  # noqa: N818
    """A row that is left out. Its arguments are the reason, and what is particular to this row."""


class Item(NamedTuple):
    """A document. `text` is its content whatever the command and the tokenizer, and so decides its part."""

    where: str
    text: str
    messages: list[Message] | None = None
    tools: list[Any] | None = None
    is_pair: bool = False  # a prompt and its reply, which also make sense as plain text


def item_of(row: Row, column: str | None, chat: bool) -> Item | None:
    """None for an empty row. Of a row with both a text and a conversation, `chat` takes the conversation."""
    if not isinstance(row.value, dict):
        text, messages = (None, row.value) if isinstance(row.value, list) else (row.value, None)
    elif column:
        text = _decoded(row.cell(column))
        text, messages = (None, text) if _are_messages(text) else (row.cell(column), None)
    else:
        text, messages = row.cell("text"), _decoded(row.cell(*MESSAGES))
    if not isinstance(text, str | None):
        raise Unusable("neither text nor a list of messages")
    if (text := clean(text or "")) and not chat:
        return Item(row.where, text)
    is_pair = not (messages or column) and row.cell(*PROMPTS) is not None and row.cell(*REPLIES) is not None
    if is_pair:
        prompt, reply = _decoded(row.cell(*PROMPTS)), _decoded(row.cell(*REPLIES))
        if not _are_messages(prompt):
            parts = [row.cell(*PROMPTS), row.cell("input", "context")]
            prompt = [{"role": "user", "content": "\n\n".join(clean(str(part)) for part in parts if part is not None)}]
        messages = prompt + (reply if _are_messages(reply) else [{"role": "assistant", "content": row.cell(*REPLIES)}])
    if not messages:
        if not text and isinstance(row.value, dict):
            _check_columns(row, (column,) if column else COLUMNS)
        return Item(row.where, text) if text else None
    if not _are_messages(messages):
        raise Unusable("neither text nor a list of messages")
    if len(messages) > MOST_MESSAGES:
        raise Unusable(f"over {MOST_MESSAGES:,} messages")
    turns = [_message(message) for message in messages]
    if isinstance(system := row.cell("system"), str) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": clean(system)})
    if not isinstance(tools := _decoded(row.cell("tools")), list | None):
        raise Unusable("tools that are not a list")
    said = (part for turn in turns for part in (turn["content"], *map(as_json, turn.get("tool_calls", []))) if part)
    text = text or "\n\n".join(said)
    return Item(row.where, text, turns, tools or None, is_pair) if text else None


def clean(text: str) -> str:
    """Half of a surrogate pair, which JSON allows and tokenizers do not, becomes a question mark."""
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()


def as_json(value: Any) -> str:
    return clean(json.dumps(value, ensure_ascii=False, default=str))


def _check_columns(row: Row, wanted: tuple[str, ...]) -> None:
    if row.cell(*PROMPTS, *REPLIES) is not None and len(wanted) > 1:
        raise Unusable("only one of a prompt and its reply", f"it has {list(row.value)}; choose one with --column")
    has_column = {name.lower() for name in wanted} & {str(key).strip().lower() for key in row.value}
    if not has_column and not all(map(is_blank, row.value.values())):
        names = " or ".join(map(repr, wanted[:2]))
        raise Unusable(f"no column {names}", f"only {list(row.value)[:20]}; choose one with --column")


def _decoded(value: Any) -> Any:
    """A list or an object that a table holds as text: in JSON, or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(_field(x, "role", "from"), str) for x in value or [None])


def _field(message: Any, *names: str) -> Any:
    return Row("", message).cell(*names)


def _message(given: Message) -> Message:
    role = _field(given, "role", "from").strip().lower()
    content, calls = _field(given, "content", "value"), _decoded(_field(given, "tool_calls"))
    if role == "function_call":
        content, calls = None, _decoded(content)
    if isinstance(content, list) and (role != "tool" or all(_field(part, "text") for part in content)):
        content = "".join(map(_part, content))
    text = content if isinstance(content, str) else "" if content is None else as_json(content)
    message = {"role": ROLES.get(role, role), "content": clean(text.replace(MARK, ""))}
    if calls := calls or _field(given, "function_call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    others = ("name", "tool_call_id", "reasoning_content")
    return message | {key: clean(value) for key in others if isinstance(value := _field(given, key), str)}


def _part(part: Any) -> str:
    if isinstance(part, dict) and (isinstance(part.get("text"), str) or part.get("type") == "text"):
        return part.get("text") or ""
    if not isinstance(part, str):
        raise Unusable("content that is not text, such as an image")
    return part


def _call(call: Any) -> Message:
    """As chat templates take it: under "function", with the arguments as an object."""
    function = _field(call, "function") or call
    if not isinstance(name := _field(function, "name"), str):
        raise Unusable("a tool call without a name")
    arguments = _decoded(_field(function, "arguments")) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
