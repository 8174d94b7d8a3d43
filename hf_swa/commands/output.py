"""A command's output folder: whose it is, and which stages are already done there."""

import contextlib
import copy
import errno
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ..errors import InputError
from ..hf.saving import write_errors
from ..spec import formats

WORK = ".hf-swa"
EARLIER = "earlier"
Location = str | os.PathLike[str]


def _write_whole(path: Path, data: bytes) -> None:
    """A kill leaves either the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


class Record(NamedTuple):
    job: dict[str, Any]  # all that the results depend on, with files by their content. None counts as absent
    chosen: dict[str, Any] | None  # the defaults that it began with, which hold when it resumes. None in format 1


def read_record(folder: Path) -> Record | None:
    """What the command that began this folder was asked to do."""
    path = folder / WORK / "job.json"
    if not path.is_file():
        return None
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); choose a new folder") from error
    is_first = isinstance(data, dict) and data.get("format_version") == 1
    formats.OUTPUT_FOLDER.check(data, {"job"} if is_first else {"job", "chosen"})
    return Record(data["job"], data.get("chosen"))


class OutputFolder:
    def __init__(self, out: Location) -> None:
        """Looks, and writes nothing."""
        self.path = Path(out)
        self.work = self.path / WORK
        self.training = self.work / "training"  # the Trainer's checkpoints, until the model is saved
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write to {self.path}: {nearest} is not a writable folder")
        has_files = self.path.exists() and any(path != self.work for path in self.path.iterdir())
        self.previous = self.stored = read_record(self.path)
        if self.previous is None and has_files:
            raise InputError(f"{self.path} already holds other files; choose a new or empty folder")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For this run alone; a kill frees it too. A run that kept nothing leaves nothing."""
        made = [path for path in (self.work.absolute(), *self.work.absolute().parents) if not path.exists()]
        with write_errors(self.path), _torch_write_errors():
            self.work.mkdir(parents=True, exist_ok=True)
            try:
                (lock := FileLock(self.work / "lock", timeout=0)).acquire()
            except Timeout:
                raise InputError(
                    f"another run is writing to {self.path}; wait for it, or choose a new folder"
                ) from None
            try:
                if read_record(self.path) != self.stored:
                    raise InputError(f"another run has just written to {self.path}; choose a new folder")
                yield
            finally:
                with contextlib.suppress(OSError):
                    if not self.is_done("job"):
                        (self.work / "lock").unlink()
                        for path in made:
                            path.rmdir()
                lock.release()

    def check(self, record: Record, free: Iterable[str] = ()) -> set[str]:
        """Refuse a folder that another job began. Returns those of the `free` keys in which it differs."""
        self.record = Record(*json.loads(as_json(record)))
        job, previous = self.record.job, (self.previous or self.record).job
        changed = {key for key in job | previous if job.get(key) != previous.get(key)}
        if fixed := sorted(changed - set(free)):
            raise InputError(
                f"{self.path} was begun with a different {', '.join(fixed)}; "
                "repeat that command to resume it, or choose a new folder"
            )
        return changed

    def forget(self, stages: Iterable[str], files: Iterable[str]) -> Path | None:
        """Drop the stages that match these patterns, and move the files to a new folder, which is returned."""
        for path in [path for pattern in stages for path in self.work.glob(f"{pattern}.json")]:
            path.unlink()
        if not (found := [name for name in files if (self.path / name).exists()]):
            return None
        folder = next(path for n in itertools.count(1) if not (path := self.path / EARLIER / str(n)).exists())
        folder.mkdir(parents=True)
        for name in found:
            (self.path / name).replace(folder / name)
        return folder

    def claim(self) -> Path:
        """The folder for work in progress."""
        if self.stored != self.record:
            record = {"format_version": formats.OUTPUT_FOLDER.version, **self.record._asdict()}
            _write_whole(self.work / "job.json", as_json(record))
            self.stored = self.record
        return self.work

    def part(self, folder: Path) -> "OutputFolder":
        """A folder inside this one, with stages and a training of its own."""
        self.claim()
        folder.mkdir(parents=True, exist_ok=True)
        part = copy.copy(self)
        part.path, part.work, part.training = folder, folder, folder / "training"
        return part

    def write_once(self, name: str, data: bytes) -> None:
        """A file that is there already came from this same job, and may have been edited since."""
        if not (self.path / name).exists():
            self.claim()
            _write_whole(self.path / name, data)

    def is_done(self, name: str) -> bool:
        return (self.work / f"{name}.json").exists()

    def result(self, name: str) -> Any:
        try:
            return json.loads((path := self.work / f"{name}.json").read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}); delete it to run that stage again") from error

    def stage(self, name: str, compute: Callable[[], Any]) -> Any:
        """The stored result of a stage, computing it first if there is none."""
        if not self.is_done(name):
            result = as_json(compute())
            _write_whole(self.claim() / f"{name}.json", result)
        return self.result(name)


@contextlib.contextmanager
def _torch_write_errors() -> Iterator[None]:
    """`torch.save`, which the Trainer uses, reports a full disk as a failed assertion of its zip writer."""
    try:
        yield
    except RuntimeError as error:
        if "inline_container" not in str(error):
            raise
        raise OSError(errno.ENOSPC, str(error)) from error


def written(result: object, out: Location) -> str:
    """What a command prints last. Of several processes, only the main one has a result."""
    return "" if result is None else f"\n{result}\n\nWritten to {out}"
