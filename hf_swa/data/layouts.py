"""From a row in one of the usual layouts to a text or a conversation."""

import json
from typing import Any, NamedTuple

from .cells import decoded, looks_like_messages
from .files import Row, is_blank
from .prompts import MARK

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS, REPLIES = ("prompt", "instruction"), ("completion", "output", "response")
COLUMNS = ("text", *MESSAGES, *PROMPTS, *REPLIES)
ROLES = {
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "function": "tool", "developer": "system"},
}
BESIDE = ("input", "context", "history", "system", "tools", "functions")
REASONING, LABELS = ("reasoning_content", "thinking", "reasoning"), ("name", "tool_call_id")
_READ = ("role", "from", "content", "value", "tool_calls", "function_call", *REASONING)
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
    unread: tuple[str, ...] = ()  # the columns that hold something more


class _Cells:
    """Hands out the cells of a row, and knows which are left."""

    def __init__(self, row: Row) -> None:
        cells = row.value if isinstance(row.value, dict) else {"text": row.value}
        self.left = {str(key): value for key, value in cells.items() if not is_blank(value)}

    def take(self, *names: str) -> Any:
        """As `Row.cell`."""
        keys = {key.strip().lower(): key for key in self.left} | {key: key for key in self.left}
        found = (keys[each] for name in names for each in (name, name.lower()) if each in keys)
        return None if (key := next(found, None)) is None else self.left.pop(key)

    def unread(self, *texts: str) -> tuple[str, ...]:
        """Those that are left, but for numbers and for what only repeats a part of `texts`."""
        rest = ((key, x) for key, x in self.left.items() if not isinstance(x, int | float))
        return tuple(key for key, x in rest if not (isinstance(x, str) and any(clean(x) in text for text in texts)))


def item_of(row: Row, column: str | None, chat: bool, needs_reply: bool = True) -> Item | None:
    """None for an empty row. Of a row with both a text and a conversation, `chat` takes the conversation."""
    cells = _Cells(row)
    text = cells.take(column if column and isinstance(row.value, dict) else "text")
    if messages := None if isinstance(row.value, str) else _as_messages(text):
        text = None
    if not isinstance(text, str | None):
        raise Unusable("neither text nor a list of messages")
    if (text := clean(text or "")) and not chat:
        return Item(row.where, text, unread=cells.unread(text))
    if not (messages or column):
        messages = _as_messages(given := cells.take(*MESSAGES))
        if not messages and decoded(given):
            raise Unusable("neither text nor a list of messages")
    is_whole = row.cell(*REPLIES) is not None or not needs_reply
    is_pair = not (messages or column) and row.cell(*PROMPTS) is not None and is_whole
    if is_pair:
        if not (messages := _as_messages(prompt := cells.take(*PROMPTS))):
            parts = (clean(str(x)) for x in (prompt, cells.take("context"), cells.take("input")) if x is not None)
            messages = [{"role": "user", "content": "\n\n".join(dict.fromkeys(parts))}]
        messages = _history(cells.take("history")) + messages
    if not messages:
        if not text and isinstance(row.value, dict):
            _check_columns(row, (column,) if column else COLUMNS)
        return Item(row.where, text, unread=cells.unread(text)) if text else None
    if (is_pair or _message(messages[-1])["role"] != "assistant") and (reply := cells.take(*REPLIES)) is not None:
        messages = messages + _turns(reply, "assistant")
    if len(messages) > MOST_MESSAGES:
        raise Unusable(f"over {MOST_MESSAGES:,} messages")
    turns = [_message(message) for message in messages]
    if isinstance(row.cell("system"), str) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": clean(cells.take("system"))})
    tools = _tools(cells)
    parts = (part for turn in turns for part in (turn["content"], *map(as_json, turn.get("tool_calls", []))) if part)
    said = "\n\n".join(parts)
    return Item(row.where, text or said, turns, tools or None, is_pair, cells.unread(said)) if text or said else None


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


def _as_messages(cell: Any) -> list[Message] | None:
    """None for a cell that is something else, such as plain text."""
    if not looks_like_messages(cell):
        return cell if _are_messages(cell) else None
    if not _are_messages(messages := decoded(cell)):
        raise Unusable("a list of messages that is damaged or cut short")
    return messages


def _turns(cell: Any, role: str) -> list[Message]:
    return _as_messages(cell) or [{"role": role, "content": cell}]


def _history(cell: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a prompt and its reply."""
    if _are_messages(pairs := decoded(cell) or []):
        return pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Unusable("a history that is not a list of pairs")
    return [{"role": role, "content": x} for pair in pairs for role, x in zip(("user", "assistant"), pair, strict=True)]


def _tools(cells: _Cells) -> list[Any]:
    tools, functions = (decoded(cells.take(name)) or [] for name in ("tools", "functions"))
    if not isinstance(tools, list) or not isinstance(functions, list):
        raise Unusable("tools that are not a list")
    return tools + [x if _field(x, "function") else {"type": "function", "function": x} for x in functions]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(_field(x, "role", "from"), str) for x in value or [None])


def _field(message: Any, *names: str) -> Any:
    return Row("", message).cell(*names)


def _message(given: Message) -> Message:
    role = _field(given, "role", "from").strip().lower()
    content, calls = _field(given, "content", "value"), decoded(_field(given, "tool_calls"))
    if role == "function_call":
        content, calls = None, decoded(content)
    if isinstance(content, list) and (role != "tool" or all(_field(part, "text") for part in content)):
        content = "".join(map(_part, content))
    text = content if isinstance(content, str) else "" if content is None else as_json(content)
    message = {"role": ROLES.get(role, role), "content": clean(text.replace(MARK, ""))}
    if calls := calls or _field(given, "function_call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if isinstance(reasoning := _field(given, *REASONING), str):
        message[REASONING[0]] = clean(reasoning)
    for key, value in given.items():
        if (name := str(key).strip().lower()) not in _READ and not is_blank(value):
            is_known = name in LABELS
            message[name if is_known else str(key)] = clean(str(value)) if is_known or isinstance(value, str) else value
    return message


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
    arguments = decoded(_field(function, "arguments")) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
