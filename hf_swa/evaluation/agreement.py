"""How closely a model follows the original on the user's prompts, from the records of `replies.compare`."""

from typing import Any

from .intervals import Record, pooled_interval, sign

SHORTEST_BAND = 256


def band(record: Record) -> int:
    """The power of two that its prompt's length rounds up to."""
    return max(1 << (record["length"] - 1).bit_length(), SHORTEST_BAND)


def leaves_window(record: Record, pattern: Record | None) -> bool:
    """The reply's last token is predicted, and never read."""
    return not pattern or record["length"] + record["tokens"] - 1 > pattern["window"] + pattern["sinks"]


def per_token(records: list[Record], key: str, is_share: bool = False) -> Any:
    """Each token has the same weight in the mean, and the interval is over the prompts."""
    return pooled_interval([(record[key], record["tokens"]) for record in records], is_share, digits=9)


def _figures(records: list[Record]) -> Record:
    kl, top1 = per_token(records, "kl"), per_token(records, "same", is_share=True)
    return {
        "kl": kl["mean"],
        "top1": top1["mean"],
        "kl_margin": kl["margin"],
        "top1_margin": top1["margin"],
        "count": len(records),
        "tokens": sum(record["tokens"] for record in records),
        "unchanged": sum(record["same"] == record["tokens"] for record in records),
    }


def agreement(records: list[Record], pattern: Record | None) -> Record:
    """Over all prompts, over those that leave the pattern's window, and for each band of lengths."""
    far = [record for record in records if leaves_window(record, pattern)]
    return _figures(records) | {
        "within_window": len(records) - len(far),
        "beyond_window": _figures(far) if far else None,
        "lengths": [
            {"up_to": most, **_figures([record for record in records if band(record) == most])}
            for most in sorted(set(map(band, records)))
        ],
    }


def figure(figures: Record, key: str) -> Record:
    """ "kl" or "top1", as an interval."""
    return {"mean": figures[key], "margin": figures[f"{key}_margin"]}


def shortfall(name: str, figures: Record, least: float) -> str | None:
    """Why an `agreement` does not show that `least` of the likeliest tokens are kept.

    Short prompts cannot cover for long ones: those past the window must pass alone, and no band may clearly fail.
    """
    if (far := figures["beyond_window"]) is None:
        return f"your prompts could not measure what {name} loses: none of them leaves the window"

    def surplus(part: Record) -> int:
        return sign({"mean": part["top1"] - least, "margin": part["top1_margin"]})

    parts = {"that leave the window": far, "as a whole": figures}
    low = {f"of up to {part['up_to']:,} tokens": part for part in figures["lengths"] if surplus(part) < 0}
    where, worst = min((parts | low).items(), key=lambda item: item[1]["top1"])
    kept = f"{name} keeps {worst['top1']:.1%} of the likeliest tokens on your prompts {where}"
    if worst["top1"] < least:
        return f"{kept}, under {least:.1%}"
    if least and min(map(surplus, parts.values())) <= 0:
        return f"your prompts are inconclusive: {kept}, but the 95% interval does not rule out under {least:.1%}"
    return None
