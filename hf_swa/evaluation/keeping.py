"""The shares that a conversion keeps, and the words for a search's record."""

from collections.abc import Iterator

from ..data.tally import counted
from ..spec.rounding import BITS
from ..spec.sizes import size
from .intervals import Record
from .results import Results, longest

PERPLEXITY, PROMPTS = "perplexity", "your prompts"


def perplexity_kept(before: Record, side: Record) -> float:
    return before["perplexity"]["value"] / side["perplexity"]["value"]


def shares(results: Results) -> dict[str, float]:
    """The first variant's, beyond its window. A task counts at the longest length that can measure it."""
    found, summary = {PERPLEXITY: perplexity_kept(results["before"], results["after"])}, results["summary"]
    if far := summary.get("prompts", {}).get("beyond_window"):
        found[PROMPTS] = far["top1"]
    for name, task in summary["tasks"].items():
        if kept := [cell["retained"] for cell in task["variants"][0]["lengths"] if cell["retained"] is not None]:
            found[name] = kept[-1]
    return found


def name_of(candidate: Record) -> str:
    if candidate["plain"]:
        name = f"plain {BITS[candidate['kv_dtype']]}-bit cache"
    else:
        rounded = f" in {candidate['kv_dtype']}" * bool(candidate["kv_dtype"] and candidate["full_heads"])
        name = f"window {candidate['window']:,}, {counted(candidate['full_heads'], 'full head')}{rounded}"
    return name + ", trained" * candidate["trained"]


def _lowest(candidate: Record) -> tuple[float, str]:
    return min((share, measure) for measure, share in candidate["kept"].items())


def _described(search: Record, candidate: Record) -> str:
    share, measure = _lowest(candidate)
    return (
        f"{name_of(candidate)}: {size(candidate['bytes'])} at {search['length']:,} tokens, or "
        f"{candidate['bytes'] / search['whole_bytes']:.1%} of the original's cache. On data that the search did not "
        f"see, its lowest share is {share:.1%}, on {measure}"
    )


def failure(search: Record) -> str:
    """Why a search did not reach its `keep`; empty if it did."""
    if not (last := search["confirmations"][-1])["shortfalls"]:
        return ""
    nearest = max(search["confirmations"], key=_lowest)
    saved = "" if nearest is last else f" The checkpoint is the last that was tried, {name_of(last)}."
    return (
        f"No candidate was confirmed to keep {search['keep']:.1%} on every measure. The nearest is "
        f"{_described(search, nearest)}.{saved} What fell short: {'; '.join(last['shortfalls'])}."
    )


def outcome(results: Results) -> Iterator[str]:
    """For the verdict."""
    if search := results.get("search"):
        *earlier, last = search["confirmations"]
        goal = (
            f"The smallest cache found to keep {search['keep']:.1%} on every measure"
            if search["keep"]
            else f"The best quality found within {size(search['budget_bytes'])}"
        )
        yield failure(search) or f"{goal} is {_described(search, last)}."
        if earlier and not last["shortfalls"]:
            yield f"Tried first on the same data, and not confirmed: {'; '.join(map(name_of, earlier))}."
        if last["plain"] and not last["trained"] and not last["shortfalls"]:
            yield (
                "So a plain rounded cache alone is the better choice, and the original model needs no conversion: "
                f"serve it with vLLM's --kv-cache-dtype {last['kv_dtype']}_per_token_head."
            )
        if (measured := longest(results)) < search["length"]:
            yield f"Quality was measured up to {measured:,} tokens only; at {search['length']:,} it may be lower."
