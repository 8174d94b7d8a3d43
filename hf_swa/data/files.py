"""Reading the user's data: each item is a text, or a conversation."""

import csv
import glob
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

TEXT = (".txt", ".md")
BUILDERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet"}
SUFFIXES = (*TEXT, ".csv", *BUILDERS)
Item = str | list[dict[str, Any]]


class Data(NamedTuple):
    """A file, a folder of files, or a Hub dataset."""

    name: str
    column: str | None = None  # by default "text", or else "messages"
    config: str | None = None
    split: str = "train"
    exclude: Path | None = None  # a folder of our own output

    def items(self, max_characters: int, columns: tuple[str, ...] = ("text", "messages")) -> Iterator[Item]:
        for row in self._rows(max_characters):
            name = row.column(
                (self.column,) if self.column and not row.is_whole_file else columns, "; choose one with --column"
            )
            value = row.cells[name] or ""
            if not isinstance(value, str) and not (isinstance(value, list) and all(map(_is_message, value))):
                raise InputError(
                    f"column {name!r} of {row.file} holds neither text nor a list of messages with a role and a text "
                    f"content, in row {row.number}"
                )
            yield value

    def table(self, columns: tuple[tuple[str, ...], ...], max_characters: int) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, and the text of its cell in each column. A column may go by several names."""
        for row in self._rows(max_characters):
            where, values = f"row {row.number} of {row.file}", [row.cells[row.column(names)] for names in columns]
            if not all(isinstance(value, str | int | float | None) for value in values):
                raise InputError(f"{where} must hold plain text in {', '.join(names[0] for names in columns)}")
            yield where, ["" if value is None else str(value).replace("\r\n", "\n").strip() for value in values]

    def _rows(self, max_characters: int) -> Iterator["_Row"]:
        path = Path(self.name)
        try:
            if path.exists():
                for file in self._listing(path) if path.is_dir() else [path]:
                    yield from _file(file, max_characters)
            elif path.suffix.lower() in SUFFIXES or self.name.startswith(("/", ".")):
                raise InputError(f"there is no file {self.name}")
            else:
                yield from _numbered(_stream(self.name, name=self.config, split=self.split), self.name)
        except InputError:
            raise
        except UnicodeError as error:
            raise InputError(f"{self.name} is not UTF-8 text; save it as UTF-8 ({error})") from error
        except Exception as error:  # datasets and pyarrow have no common base class
            kind = self.name if path.exists() else f"{self.name} as a file or a Hub dataset"
            raise InputError(f"cannot read {kind}: {error}") from error

    def _listing(self, folder: Path) -> list[Path]:
        def is_data(path: Path) -> bool:
            hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            ours = self.exclude and path.resolve().is_relative_to(self.exclude.resolve())
            return path.suffix.lower() in SUFFIXES and not hidden and not ours

        return sorted(filter(is_data, folder.rglob("*")))


def _stream(path: str, **options: Any) -> Iterator[dict[str, Any]]:
    import datasets

    return iter(datasets.load_dataset(path, streaming=True, **options))


class _Row(NamedTuple):
    file: str
    number: int
    cells: dict[str, Any]
    is_whole_file: bool = False

    def column(self, wanted: tuple[str, ...], advice: str = "") -> str:
        """The first of `wanted` that the row has, in any letter case."""
        names = {key.strip().lower(): key for key in self.cells} | {key: key for key in self.cells}
        if name := next((names.get(c) or names[c.lower()] for c in wanted if c in names or c.lower() in names), None):
            return name
        if self.file.lower().endswith(".csv"):
            advice += " (a CSV must start with its header, and separate fields with commas)"
        raise InputError(f"{self.file} has no column {' or '.join(map(repr, wanted))}, only {list(self.cells)}{advice}")


def _file(path: Path, max_characters: int) -> Iterator[_Row]:
    suffix = path.suffix.lower()
    if suffix and suffix not in SUFFIXES:
        raise InputError(f"cannot read {suffix} files; use {', '.join(SUFFIXES)}")
    if suffix in BUILDERS:
        if path.stat().st_size:
            yield from _numbered(_stream(BUILDERS[suffix], data_files=glob.escape(str(path)), split="train"), path.name)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".csv":  # not through datasets, which would read "NA" as missing and "007" as a number
            csv.field_size_limit(max(csv.field_size_limit(), min(max_characters, 2**31 - 1)))
            lines = itertools.dropwhile(lambda line: not line.strip(", \t\n"), file)
            yield from _numbered(csv.DictReader(lines, strict=True), path.name)
        else:
            text = "".join(itertools.islice(iter(lambda: file.read(2**20), ""), max_characters // 2**20 + 1))
            yield _Row(path.name, 1, {"text": text}, is_whole_file=True)


def _numbered(rows: Iterator[dict[Any, Any]], file: str) -> Iterator[_Row]:
    for number, cells in enumerate(rows, 1):
        if None in cells:
            raise InputError(
                f"row {number} of {file} has more fields than its header; separate fields with commas, not "
                "semicolons or tabs, and quote text that has commas"
            )
        yield _Row(file, number, cells)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
