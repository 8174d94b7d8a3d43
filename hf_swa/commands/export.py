"""`export`: write a checkpoint as a stock architecture."""

from typing import Any

from ..hub.export import export


def run(**arguments: Any) -> str:
    text = "A stock {architecture}; logits differ by at most {largest_difference:.1e} after {tokens:,} tokens."
    return f"{text.format(**export(**arguments))}\nWritten to {arguments['out']}"
