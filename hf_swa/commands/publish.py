"""`publish`: upload a checkpoint to the Hub."""

from typing import Any

from ..hub.publishing import publish


def run(**arguments: Any) -> str:
    return str(publish(**arguments))
