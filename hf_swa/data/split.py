"""Which documents are held out. That depends on the data alone, so it is the same in every command."""

import hashlib
import itertools
from collections.abc import Iterator

from .layouts import Item
from .tally import Tally

HEAD = 2**23  # characters; a quarter of these first ones is held out


def _identity(item: Item) -> tuple[bytes, int]:
    """A key and a size, both equal for copies of a document that differ in spacing or letter case."""
    letters = "".join(item.text[:HEAD].lower().split())
    return hashlib.blake2b(letters.encode(), digest_size=12).digest(), len(letters)


def split(items: Iterator[Item], tally: Tally) -> tuple[list[Item], Iterator[Item]]:
    """The documents to hold out, and those to train on, which are read as they are needed."""
    head, sizes, total = [], {}, 0
    for item in items:
        key, size = _identity(item)
        head.append((key, item))
        sizes[key] = size
        total += min(len(item.text), HEAD)
        if total >= HEAD * (1 if len(sizes) > 1 else 2):
            break
    total, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__, default=b"")
    is_text = any(key == largest and not item.messages for key, item in head)
    cut = largest if is_text and sizes[largest] > total * 3 / 4 else None
    chosen, size = {cut} if cut else set(), 0
    for key in [] if cut else sorted(sizes):
        if size < total / 4 and size + sizes[key] <= total / 2:
            chosen.add(key)
            size += sizes[key]
    held_out, train, taken = [], [], set()
    for key, item in head:
        if key not in chosen:
            train.append(item)
        elif key in taken:
            tally.note("row", "left out: a copy of a held-out document", item.where)
        else:
            taken.add(key)
            at = _word_boundary(item.text, min(len(item.text), HEAD) // 4) if key == cut else len(item.text)
            held_out.append(item._replace(text=item.text[:at]))
            train += [item._replace(text=item.text[at:])] if key == cut else []

    def is_new(item: Item) -> bool:
        if is_copy := _identity(item)[0] in chosen:
            tally.note("row", "left out: a copy of a held-out document", item.where)
        return not is_copy

    return held_out, itertools.chain(train, filter(is_new, items))


def _word_boundary(text: str, at: int) -> int:
    return found if (found := text.find(" ", at, at + 100)) >= 0 else at
