"""A converted checkpoint beside its original in `vllm serve`, with the same cache and vLLM's other defaults.

python -m eval.serving long|short CHECKPOINT ORIGINAL
"""

import argparse
import bisect
import contextlib
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hf_swa.planning import machine

from .pages import RESULTS, fill, markdown
from .servers import Server, serving

ORIGINAL, CONVERTED = "Original", "Converted"
SPINS = 1.2  # seconds for which a server keeps a core busy after its last request


def at_once(server: Server, count: int, length: int, new: int, seed: int) -> list[list[float]]:
    """Random prompts, so that none is in the prefix cache."""
    rng = random.Random(seed)
    prompts = [[rng.randrange(10, 200) for _ in range(length)] for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda prompt: server.token_times(prompt, new), prompts))


def long_prompts(server: Server, count: int, length: int, new: int) -> dict[str, float]:
    alone = min(first - sent for seed in (1, 2) for sent, first in at_once(server, 1, length - new, 1, seed))
    replies = at_once(server, count, length - new, new, 0)
    firsts, lasts = (sorted(times[index] for times in replies) for index in (1, -1))
    gaps = [
        (bisect.bisect(firsts, before) - bisect.bisect_left(lasts, after), after - before)
        for times in replies
        for before, after in zip(times[1:], times[2:], strict=False)
    ]
    held, start = max(running for running, _ in gaps), min(times[0] for times in replies)
    return {
        "held": held,
        "decoding": held / statistics.median(gap for running, gap in gaps if running == held),
        "overall": count * new / (lasts[-1] - start),
        "first_alone": alone,
        "first_median": statistics.median(firsts) - start,
    }


def short_prompts(servers: dict[str, Server], shapes: list[tuple[int, int, int]], rounds: int) -> list[dict[str, Any]]:
    """The servers take turns, so that both meet the same disturbances."""
    rows = []
    for count, length, new in shapes:
        seconds: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(rounds):
            for name, server in servers.items():
                time.sleep(SPINS)
                replies = at_once(server, count, length, new, hash((count, length, turn)))
                seconds[name].append(max(x[-1] for x in replies) - min(x[0] for x in replies))
        rows.append({"shape": [count, length, new]} | {name: statistics.median(x) for name, x in seconds.items()})
    return rows


def long_table(results: dict[str, Any]) -> str:
    job, base = results["settings"], results["rows"][ORIGINAL]
    header = [
        "",
        "Requests held",
        "Decoded tokens/s, cache full",
        "Tokens/s, whole job",
        "First token, alone",
        "Median",
    ]
    rows = [
        [name]
        + [f"{x[key]:.0f} ({x[key] / base[key]:.2f}x)" for key in ("held", "decoding", "overall")]
        + [f"{x[key]:.1f} s" for key in ("first_alone", "first_median")]
        for name, x in results["rows"].items()
    ]
    return (
        f"{job['requests']} requests at once, each of {job['length'] - job['new']:,} prompt tokens and {job['new']} "
        f"new ones, in a cache of {job['cache']} MiB ({results['hardware']}):\n\n{markdown(header, rows)}"
    )


def short_table(results: dict[str, Any]) -> str:
    rows = [
        [*map(str, x["shape"]), f"{x[ORIGINAL]:.2f} s", f"{x[CONVERTED]:.2f} s ({x[CONVERTED] / x[ORIGINAL] - 1:+.0%})"]
        for x in results["rows"]
    ]
    return (
        f"The time until all replies are complete, as the median of {results['settings']['rounds']} turns "
        f"({results['hardware']}):\n\n{markdown(['Requests', 'Prompt', 'New', ORIGINAL, CONVERTED], rows)}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", choices=["long", "short"])
    parser.add_argument("checkpoint")
    parser.add_argument("original")
    parser.add_argument("--export", help="a folder from `hf-swa export`, to give the long prompts too")
    for name, default in {"cache": 368, "length": 4096, "new": 512, "requests": 16, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="MiB" * (name == "cache"))
    parser.add_argument("--write", action="store_true", help="update docs/vllm.md")
    given = parser.parse_args(arguments)
    flags = "--kv-cache-memory-bytes", str(given.cache * 2**20), "--max-model-len", str(given.length)
    models, rows = {ORIGINAL: given.original, CONVERTED: given.checkpoint}, {}
    if given.prompts == "short":
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(serving(model, *flags)) for name, model in models.items()}
            rows = short_prompts(servers, [(1, 32, 32), (8, 32, 32), (1, 200, 32), (8, 200, 32)], given.rounds)
    else:
        for name, model in (models | ({"Export": given.export} if given.export else {})).items():
            with serving(model, *flags) as server:
                rows[name] = long_prompts(server, given.requests, given.length, given.new)
    settings = {name: getattr(given, name) for name in ("cache", "length", "new", "requests", "rounds")}
    results = {"hardware": machine.describe(machine.Processes(None).device), "settings": settings, "rows": rows}
    print(table := (short_table if given.prompts == "short" else long_table)(results))
    if given.write:
        (RESULTS / f"serving-{given.prompts}.json").write_text(json.dumps(results, indent=1) + "\n")
        fill("vllm.md", given.prompts, table)


if __name__ == "__main__":
    main()
