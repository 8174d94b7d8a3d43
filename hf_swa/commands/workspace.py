"""A command's output folder: whose it is, and which stages are already done there."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..pattern import check_format

FORMAT_VERSION = 1
WORK = ".hf-swa"


def _write_whole(path: Path, data: bytes) -> None:
    """A kill leaves either the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def recorded_job(folder: Path) -> dict[str, Any] | None:
    """What the command that began this folder was asked to do."""
    path = folder / WORK / "job.json"
    if not path.is_file():
        return None
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); choose a new folder") from error
    check_format("output folder", data, FORMAT_VERSION, {"job"})
    return dict(data["job"])


class Workspace:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        """Looks, and writes nothing."""
        self.out = Path(out)
        self.work = self.out / WORK
        nearest = next(path for path in (self.out, *self.out.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write to {self.out}: {nearest} is not a writable folder")
        self.previous = recorded_job(self.out)
        if self.previous is None and self.out.exists() and any(path != self.work for path in self.out.iterdir()):
            raise InputError(f"{self.out} already holds other files; choose a new or empty folder")

    def check(self, job: dict[str, Any]) -> None:
        self.job = json.loads(as_json(job))
        previous = self.job if self.previous is None else self.previous
        if changed := sorted(key for key in self.job | previous if self.job.get(key) != previous.get(key)):
            raise InputError(
                f"{self.out} was begun with a different {', '.join(changed)}; "
                "repeat that command to resume it, or choose a new folder"
            )

    def claim(self) -> Path:
        """The folder for work in progress."""
        if not (self.work / "job.json").exists():
            self.work.mkdir(parents=True, exist_ok=True)
            _write_whole(self.work / "job.json", as_json({"format_version": FORMAT_VERSION, "job": self.job}))
        return self.work

    def write_once(self, name: str, data: bytes) -> None:
        """A file that is there already came from this same job, and may have been edited since."""
        if not (self.out / name).exists():
            self.claim()
            _write_whole(self.out / name, data)

    def is_done(self, name: str) -> bool:
        return (self.work / f"{name}.json").exists()

    def stage(self, name: str, compute: Callable[[], Any]) -> Any:
        """The stored result of a stage, computing it first if there is none."""
        path = self.work / f"{name}.json"
        if not self.is_done(name):
            result = as_json(compute())
            _write_whole(self.claim() / path.name, result)
        return json.loads(path.read_bytes())
