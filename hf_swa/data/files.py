"""Finding the user's data, and going through its rows."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from . import formats
from .tally import Tally

SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
ABOUT = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?|dataset_dict)(\.\w+)?", re.IGNORECASE)
NOTES = (
    r"(README|LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|CHANGELOG|CHANGES|CONTRIBUTING|CONTRIBUTORS|AUTHORS|CITATION"
    r"|CODE_OF_CONDUCT|DATASHEET|DATA(SET)?[-_]?CARD)S?([-_. ].*)?"
)


class Row(NamedTuple):
    where: str
    value: Any  # a mapping of columns, or the whole of a text file or of an entry in a JSON list

    def cell(self, *names: str) -> Any:
        """The first of these columns that is not blank, in any letter case."""
        cells = self.value if isinstance(self.value, dict) else {}
        cells = {str(key).strip().lower(): value for key, value in cells.items()} | cells
        return next((x for name in names if not is_blank(x := cells.get(name, cells.get(name.lower())))), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and value != value)


def _is_about(path: Path, has_tables: bool) -> bool:
    """Among text files alone, `notice_12.txt` is a document, so there the name must be in capitals."""
    is_note = formats.suffix_of(path) not in formats.TABLES and re.fullmatch(NOTES, path.name, re.I * has_tables)
    return bool(is_note or ABOUT.fullmatch(path.name))


class Data(NamedTuple):
    """A file, a folder of files, or a Hub dataset."""

    name: str
    column: str | None = None
    config: str | None = None
    split: str = "train"
    exclude: Path | None = None  # a folder of our own output

    def rows(self, columns: Iterable[str], max_characters: int, tally: Tally) -> Iterator[Row]:
        """`columns` are those that the caller looks for. Of a text file, about `max_characters` are read."""
        path, known, reading = Path(self.name), [name.lower() for name in columns], self.name
        try:
            if path.exists():
                files = self._listing(path, tally) if path.is_dir() else {path.name: path}
                sources: Any = ((n, formats.rows_of, (file, known, max_characters, tally)) for n, file in files.items())
            elif formats.suffix_of(path) in formats.TEXT[1:] + formats.TABLES or self.name.startswith(("/", ".")):
                raise InputError(f"there is no file {self.name}")
            else:
                sources = [(self.name, self._from_hub, ())]
            for reading, read, arguments in sources:
                tally.files.append(reading)
                for number, value in read(*arguments):
                    tally.rows += 1
                    yield Row(f"row {number} of {reading}", value)
        except InputError:
            raise
        except UnicodeError as error:
            raise InputError(f"{reading} is not UTF-8 text; save it as UTF-8 ({error})") from error
        except Exception as error:  # datasets, pandas and pyarrow have no common base class
            raise InputError(
                f"cannot read {reading}{' as a file or a Hub dataset' * (not path.exists())}: {error}"
            ) from error

    def _from_hub(self) -> formats.Rows:
        import datasets

        return formats.from_arrow(datasets.load_dataset(self.name, streaming=True, name=self.config, split=self.split))

    def _listing(self, folder: Path, tally: Tally) -> dict[str, Path]:
        """The files to read, by their names within the folder."""
        paths = sorted(self._walk(folder, tally))
        saved = {path.parent for path in paths if path.name == formats.SAVED}
        saved = {parent for parent in saved if formats.is_saved_dataset(folder / parent)}
        paths = [path for path in paths if path.parent not in saved or path.name == formats.SAVED]
        splits = {path: self._splits_of(path, path.parent in saved) for path in paths}
        has_tables = any(formats.suffix_of(path) in formats.TABLES for path in paths)
        has_split = any(self.split in names for names in splits.values())
        if self.split != "train" and not has_split:
            raise InputError(f"{self.name} has no files of the split {self.split!r}")
        files = {}
        for path in paths:
            if _is_about(path, has_tables) and (has_tables or len(path.parts) == 1):
                tally.note("file", "left out: about the data", str(path))
            elif formats.suffix_of(path) not in formats.TEXT[1:] + formats.TABLES:
                tally.note("file", "left out: of another format", str(path))
            elif has_split and splits[path] and self.split not in splits[path]:
                tally.note("file", f"left out: of another split than {self.split}", str(path))
            else:
                files[str(path)] = folder / path
        return files

    def _walk(self, folder: Path, tally: Tally) -> Iterator[Path]:
        """Links are followed last, so that a folder with two names is read once, under its own."""
        ours, root = self.exclude and self.exclude.resolve(), folder.resolve()
        waiting, seen = deque([folder]), set(root.parents)
        while waiting:
            if (real := (parent := waiting.popleft()).resolve()) in seen:
                tally.note("link", "left out: to a folder that is read already", str(parent.relative_to(folder)))
                continue
            seen.add(real)
            for path in sorted(parent.iterdir()):
                name = path.relative_to(folder)
                if path.name.startswith("."):
                    tally.note("folder" if path.is_dir() else "file", "left out: hidden", str(name))
                elif not (path.is_dir() or path.is_file()):
                    tally.note("file", "left out: a broken link, or not a regular file", str(name))
                elif ours and path.resolve().is_relative_to(ours):
                    continue
                elif path.is_dir():
                    (waiting.append if path.is_symlink() else waiting.appendleft)(path)
                else:
                    yield name

    def _splits_of(self, path: Path, is_saved: bool) -> set[str]:
        """The splits that a file's name or folder gives. `save_to_disk` names a folder after each."""
        if is_saved and Path(self.name, "dataset_dict.json").exists():
            return {path.parts[0]}
        words = "|".join(map(re.escape, [self.split, *SPLITS]))
        return set(re.findall(rf"(?:^|[/\\])({words})(?![a-z])", str(path)))
