"""Each variant beside its rivals: the original model with nothing but a rounded cache, on the same questions."""

import math
from typing import NamedTuple

from .agreement import per_token
from .intervals import Record, pooled_interval, sign
from .results import Results, beyond_window, change, interval, longest, paired, perplexity_change, select, variants

NAMES = {"int8": "8-bit cache", "int4": "4-bit cache"}
LEAST_NATS = 0.1  # a smaller change in an answer's log-probability decides nothing, however sure it is


class Standing(NamedTuple):
    """One model's bytes and quality. Those of one report all rest on the same text, questions and prompts."""

    kind: str  # "original", "rival" or "variant"
    name: str
    side: Record
    bytes: dict[int, int]  # of its cache, at the longest length, and last at any other --kv-length
    whole: dict[int, int]  # the original's
    perplexity: Record  # the change of its logarithm
    answers: dict[str, list[Record]]  # beyond every variant's window, for each task that the original can do
    prompts: list[Record] | None

    def share_at(self, length: int) -> float:
        return self.bytes[length] / self.whole[length]

    @property
    def length(self) -> int:
        """Where sizes are compared."""
        return list(self.bytes)[-1]

    @property
    def share(self) -> float:
        return self.share_at(self.length)

    @property
    def perplexity_change(self) -> Record:
        """As a share, with the wider side of its interval."""
        centre, margin = self.perplexity["mean"], self.perplexity["margin"]
        return {"mean": math.expm1(centre), "margin": margin and math.exp(centre) * math.expm1(margin)}

    def accuracy(self, *tasks: str) -> Record | None:
        """Over these tasks, or over all."""
        chosen = [(task, record) for task in tasks or self.answers for record in self.answers[task]]
        return interval([r | {"sample": (task, r["sample"])} for task, r in chosen], lambda r: r["correct"], True)

    @property
    def top1(self) -> Record | None:
        return per_token(self.prompts, "same", is_share=True) if self.prompts else None


def standings(results: Results) -> list[Standing]:
    """The original, the rivals and the variants; none for results without rivals."""
    if not (rivals := results["rivals"]):
        return []
    before, others, length, prompts = results["before"], variants(results), longest(results), results["prompts"]
    able = [name for name, task in results["summary"]["tasks"].items() if task["able"]]

    def sizes(side: Record) -> dict[int, int]:
        return {each["length"]: each["bytes"] for each in side["cache_bytes"]}

    def standing(kind: str, side: Record, records: list[Record] | None) -> Standing:
        shared = {task: select(paired(rivals[0], side, task), length=length) for task in able}
        far = {task: [r for r in own if all(beyond_window(v, r) for v in others)] for task, own in shared.items()}
        name = "original" if side is before else side["name"]
        answers = {task: own for task, own in far.items() if own}
        return Standing(kind, name, side, sizes(side), sizes(before), perplexity_change(before, side), answers, records)

    return [standing("original", before, None)] + [
        standing(kind, side, prompts and prompts[f"{kind}s"][index])
        for kind, sides in (("rival", rivals), ("variant", others))
        for index, side in enumerate(sides)
        if side["cache_bytes"]
    ]


def advantages(one: Standing, other: Standing) -> dict[str, int]:
    """For each measure, 1 if `one` is significantly better, -1 if it is worse, and otherwise 0."""
    found = {"perplexity": -sign(perplexity_change(other.side, one.side))}
    for task, records in one.answers.items():
        pairs = [mine | {"before": theirs} for mine, theirs in zip(records, other.answers[task], strict=True)]
        found[task], log_prob = sign(change(pairs, "correct")), change(pairs, "log_prob")
        if not found[task] and log_prob and abs(log_prob["mean"]) >= LEAST_NATS:
            found[f"{task} (log P)"] = sign(log_prob)
    if one.prompts and other.prompts:
        gains = [(b["kl"] - a["kl"], a["tokens"]) for a, b in zip(one.prompts, other.prompts, strict=True)]
        found["your prompts"] = sign(pooled_interval(gains, digits=9))
    return found


def better_rival(variant: Standing, rivals: list[Standing]) -> Standing | None:
    """The smallest that takes no more bytes, and that no measure shows to be worse."""
    good = [each for each in rivals if each.share <= variant.share and min(advantages(each, variant).values()) >= 0]
    return min(good, key=lambda rival: rival.share, default=None)


def comparison(results: Results, side: Record) -> str:
    """For the verdict: the rival that is the better choice, or else how the smallest differs."""
    every = standings(results)
    if (variant := next((each for each in every if each.side is side), None)) is None:
        return ""
    rivals = [each for each in every if each.kind == "rival"]
    rival = (better := better_rival(variant, rivals)) or min(rivals, key=lambda each: each.share)
    found = advantages(rival, variant)
    parts = [
        f"{word} on {', '.join(names)}"
        for word, wanted in (("better", 1), ("worse", -1))
        if (names := [name for name, direction in found.items() if direction == wanted])
    ]
    name = f"The original model with a plain {rival.side['name']}"
    size = f"takes {rival.share:.0%} of the memory at {rival.length:,} tokens, against {variant.share:.0%}"
    quality = f"it is significantly {' and '.join(parts)}" if parts else "no measure here tells the two apart"
    if not better:
        return f"{name} {size}; {quality}."
    combined = " --kv-dtype combines a window with rounding." * (not (side["pattern"] or {}).get("kv_dtype"))
    doubt = ", and nowhere significantly worse" * bool(parts)
    return f"{name} is the better choice: it {size}, and {quality}{doubt}.{combined}"
