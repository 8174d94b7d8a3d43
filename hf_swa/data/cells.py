"""Lists and objects that a table holds as text."""

import ast
import contextlib
import json
import re
from typing import Any

from .formats import without_nulls

_TOKEN = re.compile(
    r"""[bu]?'[^'\\]*(?:\\.[^'\\]*)*'?|[bu]?"[^"\\]*(?:\\.[^"\\]*)*"?|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S""", re.DOTALL
)


def decoded(value: Any) -> Any:
    """From JSON, or as pandas or `datasets` writes it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _from_repr):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _from_repr(text: str) -> Any:
    """Python's form, or NumPy's, which has no commas in the outer list and `array(...)` around the inner ones."""
    tokens, is_numpy = ["("], False
    for token in _TOKEN.findall(text):
        if token == "...":
            raise ValueError("NumPy left out the middle of a long list")
        if token.startswith(",") and token != ",":  # a dtype
            continue
        lacks_comma = tokens[-1] not in ("[", "{", "(", ",", ":") and token not in ("]", "}", ")", ",", ":")
        is_numpy |= lacks_comma or token == "array("
        tokens += [","] * lacks_comma + [{"array(": "(", "nan": "None"}.get(token, token)]
    value = ast.literal_eval("".join(tokens[1:]))
    return without_nulls(value, 1) if is_numpy else value


def looks_like_messages(value: Any) -> bool:
    """Whether a text is a list of messages written out, even a damaged one."""
    return (
        isinstance(value, str)
        and bool(re.match(r"""\s*\[\s*\{\s*["']""", value))
        and all(re.search(rf"""(?i)["']({keys})["']\s*:""", value) for keys in ("role|from", "content|value"))
    )
