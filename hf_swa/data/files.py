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
        path = Path(self.name)
        columns = (self.column,) if self.column else columns
        try:
            if path.exists():
                for file in self._listing(path) if path.is_dir() else [path]:
                    yield from _file(file, columns, max_characters)
            elif path.suffix.lower() in SUFFIXES or self.name.startswith(("/", ".")):
                raise InputError(f"there is no file {self.name}")
            else:
                yield from _column(_stream(self.name, name=self.config, split=self.split), columns, self.name)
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


def _file(path: Path, columns: tuple[str, ...], max_characters: int) -> Iterator[Item]:
    suffix = path.suffix.lower()
    if suffix and suffix not in SUFFIXES:
        raise InputError(f"cannot read {suffix} files; use {', '.join(SUFFIXES)}")
    if suffix in BUILDERS:
        if path.stat().st_size:
            rows = _stream(BUILDERS[suffix], data_files=glob.escape(str(path)), split="train")
            yield from _column(rows, columns, path.name)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".csv":  # not through datasets, which would read "NA" as missing and "007" as a number
            csv.field_size_limit(max(csv.field_size_limit(), min(max_characters, 2**31 - 1)))
            lines = itertools.dropwhile(lambda line: not line.strip(", \t\n"), file)
            yield from _column(csv.DictReader(lines, strict=True), columns, path.name)
        else:
            yield "".join(itertools.islice(iter(lambda: file.read(2**20), ""), max_characters // 2**20 + 1))


def _column(rows: Iterator[dict[Any, Any]], columns: tuple[str, ...], where: str) -> Iterator[Item]:
    for number, row in enumerate(rows, 1):
        if None in row:
            raise InputError(
                f"row {number} of {where} has more fields than its header; separate fields with commas, not "
                "semicolons or tabs, and quote text that has commas"
            )
        names = {key.strip().lower(): key for key in row} | {key: key for key in row}
        name = next((names.get(c) or names[c.lower()] for c in columns if c in names or c.lower() in names), None)
        if name is None:
            wanted = " or ".join(map(repr, columns))
            raise InputError(
                f"{where} has no column {wanted}, only {list(row)}; choose one with --column"
                + " (a CSV must start with its header, and separate fields with commas)"
                * where.lower().endswith(".csv")
            )
        value = row[name] or ""
        if not isinstance(value, str) and not (isinstance(value, list) and all(map(_is_message, value))):
            raise InputError(
                f"column {name!r} of {where} holds neither text nor a list of messages with a role and a text "
                f"content, in row {number}"
            )
        yield value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
