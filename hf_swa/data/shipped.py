"""Real text for an evaluation without data, which every Python installation has. Training never reads it."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError
from .prompts import encode

NAME = "Python's reference manual and standard library"
TOPICS = ("execmodel", "compound", "specialnames", "types", "formatstrings", "debugger")  # long, with little overlap
MODULES = ("argparse", "difflib", "textwrap", "calendar", "configparser", "ipaddress", "fractions", "pprint")
SPARE_MODULES = ("tarfile", "statistics", "mailbox", "smtplib", "inspect")
MOST_CHARACTERS = 16  # for each token, on average


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", "\n\n".join(texts))]


class ShippedText:
    def __init__(self, tokenizer: Any, spare: bool = False) -> None:
        """With `spare`, other modules and the rest of the manual, for a search."""
        try:
            from pydoc_data.topics import topics

            manual, folder = _paragraphs(topics[name] for name in TOPICS), Path(sysconfig.get_path("stdlib"))
            names = SPARE_MODULES if spare else MODULES
            self.code = "\n\n".join((folder / f"{name}.py").read_text(encoding="utf-8") for name in names)
        except (ImportError, KeyError, OSError) as error:
            raise InputError(f"this Python lacks the text to evaluate on ({error}); give --data") from error
        if spare:  # topics repeat each other
            used = set(manual)
            manual = [each for each in dict.fromkeys(_paragraphs(topics.values())) if each not in used]
        self.manual = "\n\n".join(manual)
        self.tokenizer = tokenizer

    def prose(self) -> list[int]:
        return encode(self.tokenizer, self.manual)

    def pieces(self, size: int, count: int) -> list[int]:
        """`count` pieces of `size` tokens in a row, of prose and code in turn; or all, if pieces would overlap."""
        found, parts = [], -(-count // 2)
        for index in range(count):
            text = (self.manual, self.code)[index % 2]
            start = len(text) * (2 * (index // 2) + 1) // (2 * parts)
            stop = start + min(MOST_CHARACTERS * size, len(text) // parts)
            found += encode(self.tokenizer, text[start:stop])[:size]
        return found if len(found) == size * count else encode(self.tokenizer, f"{self.manual}\n\n{self.code}")
