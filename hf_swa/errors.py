"""The errors that hf_swa raises on purpose. The command line prints them without a traceback."""

from typing import Any


class InputError(ValueError):
    """An argument, file or folder that cannot be used as given."""


class UnsupportedError(InputError, NotImplementedError):
    """A model or feature that hf_swa cannot compute exactly."""


class RollbackError(InputError, RuntimeError):
    """A cache was asked to go back to tokens that it has already dropped."""


class QualityError(Exception):
    """An evaluation fell short of `fail_under`. Its report has been written, and `results` holds its results."""

    def __init__(self, message: str, results: dict[str, Any]) -> None:
        super().__init__(message)
        self.results = results
