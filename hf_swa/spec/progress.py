"""Telling the user what is going on: bars on a terminal or in a notebook, and a line a minute in a log."""

import sys
from collections.abc import Iterable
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
    print(text, file=sys.stderr, flush=True)
