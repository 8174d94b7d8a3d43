"""The rows of one file, streamed, so that memory does not grow with the file."""

import bz2
import csv
import glob
import gzip
import itertools
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from ..errors import InputError
from .tally import Tally

TEXT = ("", ".txt", ".md")
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SAVED = "state.json"  # stands for the folder that `save_to_disk` wrote
WRAPPERS = ("data", "rows", "records", "examples", "items")
MOST_VALUES = 10**6  # in one JSON object
TITLE_LINES = 20
BLOCK = 2**20
Rows = Iterator[tuple[int, Any]]


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def is_saved_dataset(folder: Path) -> bool:
    return (folder / SAVED).is_file() and (folder / "dataset_info.json").is_file()


def rows_of(path: Path, columns: list[str], max_characters: int, tally: Tally) -> Rows:
    """Each row with its number. A text file is one string. `columns`, in lower case, are the known ones."""
    import datasets

    suffix = suffix_of(path)
    if path.name == SAVED and is_saved_dataset(path.parent):
        return from_arrow(datasets.load_from_disk(str(path.parent)))
    if suffix not in TEXT + TABLES:
        raise InputError(
            f"cannot read {suffix} files; use {', '.join(TEXT[1:] + TABLES)}, plain or as {', '.join(OPENERS)}"
        )
    if suffix == ".parquet":
        return from_arrow(datasets.IterableDataset.from_parquet(glob.escape(str(path.absolute()))))
    with _open(path, "rt", encoding="utf-8-sig") as file:
        if suffix in TEXT:
            text = "".join(itertools.islice(iter(lambda: file.read(BLOCK), ""), max_characters // BLOCK + 1))
            if file.read(1):
                tally.note("file", f"read only up to {len(text):,} characters", path.name)
            return iter([(1, text)])
        lines = [file.readline(BLOCK) for _ in range(TITLE_LINES)]
    if not (first := next((line.strip() for line in lines if line.strip()), "")) and not lines[-1]:
        return iter([])
    if suffix in (".csv", ".tsv"):
        return _csv(path, lines, columns, tally)
    if first.startswith("[") and sum(bool(line.strip()) for line in lines) > 1 and _is_json(first):
        lists = ((n, [x] if _is_row(x, columns) else x) for n, x in _json_lines(path))
        return ((number, row) for number, rows in lists for row in rows)
    if suffix != ".json" and first not in ("{", "[") and not first.startswith(("[{", '["')):
        return _json_lines(path)
    return _json(path, first.startswith("["), columns, tally)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _is_row(value: Any, columns: list[str]) -> bool:
    """A list holds rows, unless it is one conversation."""
    if not isinstance(value, list) or not value:
        return True
    keys = {key.strip().lower() for key in value[0]} if isinstance(value[0], dict) else set()
    return bool(keys & {"role", "from"}) and bool(keys & {"content", "value"}) and keys.isdisjoint(columns)


def from_arrow(dataset: Any) -> Rows:
    return enumerate(map(without_nulls, dataset), 1)


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(x, depth + 1) for key, x in value.items() if x is not None or not depth}
    return [without_nulls(x, depth + 1) for x in value] if isinstance(value, list) else value


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    return OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def _json_lines(path: Path) -> Rows:
    """`datasets` would force the first rows' columns and types on all the others, and turn some texts into dates."""
    with _open(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"cannot read line {number} of {path.name} as JSON: {error.msg}") from error


def _json(path: Path, is_list: bool, columns: list[str], tally: Tally) -> Rows:
    """A list, a list under a key, or one value after another. `datasets` would hold the whole file several times."""
    options = {"multiple_values": True, "use_float": True, "buf_size": BLOCK}
    with _open(path, "rb") as file:
        start = 3 * (file.read(3) == b"\xef\xbb\xbf")
        file.seek(start)
        if is_list:
            prefix = "" if _is_row([next(ijson.items(file, "item", **options), None)], columns) else "item"
        else:
            prefix = _place_of_rows(path, ijson.parse(file, **options), columns, tally)
        file.seek(start)
        yield from enumerate(ijson.items(file, prefix, **options), 1)


def _place_of_rows(path: Path, events: Iterator[tuple[str, str, Any]], columns: list[str], tally: Tally) -> str:
    """Only a file's single object, with no column of its own, can be a wrapper around the rows."""
    too_large = InputError(
        f"{path.name} has an object of over {MOST_VALUES:,} values; save its rows as a list or lines"
    )
    lists: dict[str, None] = {}  # the keys of those that are not empty
    key, item, is_row, has_ended, size = "", "", False, False, 0
    for size, (prefix, event, value) in enumerate(events):
        if has_ended:
            lists = {}
            break
        if not prefix and event == "map_key":
            key, item, is_row = value, f"{value}.item", is_row or value.strip().lower() in columns
        elif not prefix:
            has_ended = event != "start_map" and (key != "" or not item)
        elif prefix == item:
            lists[key] = None
        if size > MOST_VALUES and (is_row or lists.keys().isdisjoint(WRAPPERS)):
            raise too_large
    found = [] if is_row else [name for name in lists if name in WRAPPERS]
    if len(found) > 1:
        raise InputError(f"{path.name} has lists under both {found[0]!r} and {found[1]!r}; keep the one with the rows")
    if not found and size > MOST_VALUES:
        raise too_large
    for name in lists if found else ():
        if name != found[0]:
            tally.note("list", f"left out: beside the rows under {found[0]!r}", f"{name!r} in {path.name}")
    return f"{found[0]}.item" if found else ""


def _csv(path: Path, lines: list[str], columns: list[str], tally: Tally) -> Rows:
    """Every cell is text, so "NA" and "007" stay as they are."""
    csv.field_size_limit(2**31 - 1)
    splits = ((at, sep, next(csv.reader([line], delimiter=sep))) for at, line in enumerate(lines) for sep in ",;\t|")
    found = (split for split in splits if any(cell.strip().lower() in columns for cell in split[2]))
    if not (header := next(found, None)):
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(f"{path.name} has no header with a column {' or '.join(columns)}: {first[:200]!r}")
    at, separator, names = header
    plain = [name.strip().lower() for name in names]
    if twice := [name for name in columns if plain.count(name) > 1]:
        raise InputError(f"{path.name} has two columns named {twice[0]!r}")
    for number, line in enumerate(lines[:at], 1):
        if line.strip(",;|\t \n"):
            tally.note("line", "left out: above the header", f"line {number} of {path.name}")
    records = _records(path, at, separator if len(names) > 1 else "\x1f", len(names))
    for number, (line_number, cells) in enumerate(itertools.islice(records, 1, None), 1):
        if any(cells[len(names) :]):
            raise InputError(
                f"line {line_number} of {path.name} has more fields than its header; quote text with {separator!r}"
            )
        yield number, dict(zip(names, cells, strict=False))


def _records(path: Path, skipped: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it begins on, which `datasets` cannot tell when a quote is out of place."""
    line = ""
    with _open(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = ((line := each) for each in itertools.islice(file, skipped, None))
        reader = csv.reader(lines, delimiter=separator, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = line.rstrip("\r\n").split(separator)  # the quotes are text, as in: "Hi" she said
                if reader.line_num > start or len(cells) != width or any(cell.count('"') % 2 for cell in cells):
                    raise InputError(
                        f"cannot read line {skipped + start} of {path.name}: a cell opens with a quote that does not "
                        "close it; put the whole cell in quotes, and double those within"
                    ) from error
            if len(cells) > 1 or "".join(cells).strip():
                yield skipped + start, cells
