"""A command's output folder: whose it is, and which stages are already done there."""

import contextlib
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
from ..spec.pattern import check_format

FORMAT_VERSION = 2
WORK = ".hf-swa"
EARLIER = "earlier"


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
    check_format("output folder", data, FORMAT_VERSION, {"job"} if is_first else {"job", "chosen"})
    return Record(data["job"], data.get("chosen"))


class Workspace:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        """Looks, and writes nothing."""
        self.out = Path(out)
        self.work = self.out / WORK
        nearest = next(path for path in (self.out, *self.out.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write to {self.out}: {nearest} is not a writable folder")
        has_files = self.out.exists() and any(path != self.work for path in self.out.iterdir())
        self.previous = self.stored = read_record(self.out)
        if self.previous is None and has_files:
            raise InputError(f"{self.out} already holds other files; choose a new or empty folder")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For this run alone; a kill frees it too. A run that kept nothing leaves nothing."""
        made = [path for path in (self.work.absolute(), *self.work.absolute().parents) if not path.exists()]
        with write_errors(self.out), _torch_write_errors():
            self.work.mkdir(parents=True, exist_ok=True)
            try:
                (lock := FileLock(self.work / "lock", timeout=0)).acquire()
            except Timeout:
                raise InputError(f"another run is writing to {self.out}; wait for it, or choose a new folder") from None
            try:
                if read_record(self.out) != self.stored:
                    raise InputError(f"another run has just written to {self.out}; choose a new folder")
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
                f"{self.out} was begun with a different {', '.join(fixed)}; "
                "repeat that command to resume it, or choose a new folder"
            )
        return changed

    def forget(self, stages: Iterable[str], files: Iterable[str]) -> Path | None:
        """Drop the stages that match these patterns, and move the files to a new folder, which is returned."""
        for path in [path for pattern in stages for path in self.work.glob(f"{pattern}.json")]:
            path.unlink()
        if not (found := [name for name in files if (self.out / name).exists()]):
            return None
        folder = next(path for n in itertools.count(1) if not (path := self.out / EARLIER / str(n)).exists())
        folder.mkdir(parents=True)
        for name in found:
            (self.out / name).replace(folder / name)
        return folder

    def claim(self) -> Path:
        """The folder for work in progress."""
        if self.stored != self.record:
            _write_whole(self.work / "job.json", as_json({"format_version": FORMAT_VERSION, **self.record._asdict()}))
            self.stored = self.record
        return self.work

    def write_once(self, name: str, data: bytes) -> None:
        """A file that is there already came from this same job, and may have been edited since."""
        if not (self.out / name).exists():
            self.claim()
            _write_whole(self.out / name, data)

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
