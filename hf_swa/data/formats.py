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
    """Each row with its number. A text file is one string. `columns`, in lower case, identify a CSV's header."""
    import datasets

    suffix, pattern = suffix_of(path), glob.escape(str(path.absolute()))
    if path.name == SAVED and is_saved_dataset(path.parent):
        return from_arrow(datasets.load_from_disk(str(path.parent)))
    if suffix not in TEXT + TABLES:
        raise InputError(
            f"cannot read {suffix} files; use {', '.join(TEXT[1:] + TABLES)}, plain or as {', '.join(OPENERS)}"
        )
    if suffix == ".parquet":
        return from_arrow(datasets.IterableDataset.from_parquet(pattern))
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
        return _csv(path, pattern, lines, columns, tally)
    if suffix != ".json" and first not in ("{", "[") and not first.startswith(("[{", '["')):
        return _json_lines(path)
    return _json(path, is_list=first.startswith("["))


def from_arrow(dataset: Any) -> Rows:
    return enumerate(map(_without_nulls, dataset), 1)


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(x, depth + 1) for key, x in value.items() if x is not None or not depth}
    return [_without_nulls(x, depth + 1) for x in value] if isinstance(value, list) else value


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


def _json(path: Path, is_list: bool) -> Rows:
    """A list, a list under a key, or one value after another. `datasets` would hold the whole file several times."""
    with _open(path, "rb") as file:
        start = 3 * (file.read(3) == b"\xef\xbb\xbf")
        file.seek(start)
        prefix = "item" if is_list else _place_of_rows(path, ijson.parse(file, multiple_values=True, buf_size=BLOCK))
        file.seek(start)
        yield from enumerate(ijson.items(file, prefix, multiple_values=True, use_float=True, buf_size=BLOCK), 1)


def _place_of_rows(path: Path, events: Iterator[tuple[str, str, Any]]) -> str:
    for prefix, event, _ in itertools.islice(events, MOST_VALUES):
        if prefix in WRAPPERS and event == "start_array":
            return f"{prefix}.item"
        if not prefix and event not in ("start_map", "map_key"):
            return ""
    raise InputError(f"{path.name} is one object of over {MOST_VALUES:,} values; save its rows as a list or as lines")


def _csv(path: Path, pattern: str, lines: list[str], columns: list[str], tally: Tally) -> Rows:
    """Every cell is text, so "NA" and "007" stay as they are."""
    import datasets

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
    places = [str(index) for index in range(len(names) + 1)]  # with one more, to see a row that is too long
    table = datasets.IterableDataset.from_csv(
        pattern,
        features=datasets.Features(dict.fromkeys(places, datasets.Value("large_string"))),
        sep=separator if len(names) > 1 else "\x1f",
        names=places,
        header=None,
        skiprows=at,
        na_filter=False,
        encoding="utf-8-sig",
        engine="python",  # the other takes a stray quote to open a cell, and swallows the rows after it
        chunksize=256,
    )
    for number, row in enumerate(itertools.islice(table, 1, None), 1):
        *cells, extra = row.values()
        if extra:
            raise InputError(
                f"row {number} of {path.name} has more fields than its header; quote text with {separator!r}"
            )
        yield number, dict(zip(names, cells, strict=True))
