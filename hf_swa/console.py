"""Messages, tables and progress: bars on a terminal or in a notebook, and a line a minute in a log."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import tqdm
import tqdm.auto

LOG_SECONDS = 60


class _Lines(tqdm.tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and (self.leave or self.format_dict["elapsed"] >= LOG_SECONDS):
            print(self, end="" if self.disable and self.leave else "\n", file=sys.stderr, flush=True)


def progress(name: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar. With `leave=False`, a log shows it only if it takes long."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm.auto.tqdm(items, desc=name, unit=unit, **options)
    line = "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} so far, {remaining} left{postfix}"
    pace: dict[str, Any] = {"mininterval": LOG_SECONDS, "miniters": 1, "position": 0}
    return _Lines(items, desc=name, unit=unit, bar_format=line, **pace, **options)


def say(text: str) -> None:
    """Once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(map(_printable, text.split("\n"))), file=sys.stderr, flush=True)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first to the left and the others to the right."""
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _printable(text: str) -> str:
    """Control characters in users' text never reach the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)
