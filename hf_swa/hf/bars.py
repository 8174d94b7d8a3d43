"""Transformers' progress bars, which it draws for each load and save wherever the output goes."""

import contextlib
import sys
from collections.abc import Iterator

from transformers.utils import logging


@contextlib.contextmanager
def no_bars_in_a_log() -> Iterator[None]:
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        yield
        return
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
