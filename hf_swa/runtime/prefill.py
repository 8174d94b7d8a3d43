"""Cutting a prompt into chunks, each run only as deep as it can still reach the end."""

from collections.abc import Sequence

import numpy as np

from ..kernels.layout import Span
from ..spec.pattern import Layers

MIN_COLUMNS = 64


def chunk_tokens(device_type: str) -> int:
    """Enough tokens to keep the device's matrix products efficient."""
    return 512 if device_type == "cpu" else 4096


def reach(layers: Layers, sources: Sequence[int | None], slack: int) -> list[float]:
    """For each layer, how many tokens before the first wanted output need their keys there.

    The top layer needs a window's worth, plus `slack` for rolling back. Its keys come from the outputs of the layer
    below, which needs a window more, and so on down. A full head needs everything. A layer that uses another's keys
    passes its need on to that one.
    """
    needed: float = slack
    result, passed_on = [], [0.0] * len(layers)
    for layer, groups in reversed(list(enumerate(layers))):
        keys = needed + max((np.inf if rule.window is None else rule.window - 1 for rule, _ in groups), default=0)
        if sources and (source := sources[layer]) is not None:
            passed_on[source] = max(passed_on[source], keys)
        else:
            needed = max(keys, passed_on[layer])
        result.append(needed)
    return result[::-1]


def pieces(span: Span, after: int, needs: list[float], whole: int, size: int) -> list[tuple[int, int, int]]:
    """Cut a span that ends `after` tokens before the first wanted output into (first, stop, layers that need its keys).

    Every layer needs the document's first `whole` tokens: its sinks, and all up to its last pinned token.
    """

    def depth(stop: int) -> int:
        return sum(span.length - stop + after < needed for needed in needs)

    head = min(max(whole - span.start, 0), span.length)
    first = int(max(head, min(span.length + after - needs[0], span.length)))
    # A piece that ends where a layer stops needing tokens wastes none on that layer.
    edges = {int(edge) for needed in needs if first < (edge := span.length + after - needed) < span.length}
    stops: list[int] = []
    ends = sorted({*edges, span.length} - {first})
    for end, following in zip(ends, [*ends[1:], np.inf], strict=False):
        if following - (start := stops[-1] if stops else first) > size:
            count = -(-(end - start) // size)
            stops += [start + (end - start) * (index + 1) // count for index in range(count)]
    cuts = [(a, b, depth(b)) for a, b in zip([first, *stops], stops, strict=False)]
    if cuts and first == head <= MIN_COLUMNS and cuts[0][2] == len(needs):
        cuts[0] = (0, *cuts[0][1:])
    else:
        cuts = [(a, min(a + size, head), len(needs)) for a in range(0, head, size)] + cuts
    return cuts
