"""What a prompt of some length costs in time and memory, measured through the model's real cache."""

import itertools
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from ..cache import WindowCache
from .reading import Reader

STEPS = 8
REPEAT_BELOW = 1.0  # seconds; a quicker prefill is timed up to three times


def cost(reader: Reader, ids: list[int]) -> dict[str, Any]:
    """`ids` is read as a prompt and a few greedy steps, so the cache ends up with about that many tokens."""
    steps = min(STEPS, len(ids) // 2)
    prompt = ids[:-steps]

    def timed(run: Reader, tokens: list[int]) -> tuple[float, int]:
        start = time.perf_counter()
        token = int(run.read(tokens, 1).argmax())
        return time.perf_counter() - start, token

    def first_two_tokens() -> None:
        run = reader.fork()
        timed(run, [timed(run, prompt)[1]])

    peak = _peak_bytes(reader.model.device, first_two_tokens)  # which also warms up
    firsts: list[float] = []
    while len(firsts) < 3 and sum(firsts) < REPEAT_BELOW:
        seconds, token = timed(run := reader.fork(), prompt)
        firsts.append(seconds)
    decodes = []
    for _ in range(steps if reader.continues else 0):
        seconds, token = timed(run, [token])
        decodes.append(seconds)
    stock_bytes = sum(x.nbytes for x in run.stock_entries())
    return {
        "length": len(ids),
        "first_token_seconds": round(min(firsts), 5),
        "tokens_per_second": round(1 / median(decodes), 2) if decodes else None,
        "kv_bytes": (run.cache.nbytes if isinstance(run.cache, WindowCache) else stock_bytes) or None,
        "peak_bytes": peak,
    }


def _peak_bytes(device: torch.device, work: Callable[[], Any]) -> int | None:
    """The most that PyTorch holds during `work`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes), default=0) if device.type == "cpu" else None
