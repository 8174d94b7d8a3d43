"""The sentences that sum up the results: the user's prompts, then the worst loss, and only what the intervals carry."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..data.tally import counted
from ..spec.sizes import size
from .agreement import figure
from .intervals import Record, sign, with_margin
from .keeping import outcome
from .results import (
    OWN_SAMPLES,
    Metric,
    Results,
    fits_window,
    harness_losses,
    longest,
    metrics,
    own_tasks,
    perplexity_change,
    select,
    variants,
)
from .rivals import comparison


class Cell(NamedTuple):
    """One task at one length, before and after."""

    task: str
    able: bool
    before: Record
    after: Record

    @property
    def is_loss(self) -> bool:
        return sign(self.after["accuracy_change"]) < 0 or sign(self.after["log_prob_change"]) < 0

    @property
    def severity(self) -> tuple[float, float]:
        return -self.after["accuracy_change"]["mean"] * self.able, -self.after["log_prob_change"]["mean"]

    @property
    def accuracy(self) -> str:
        was, now = (side["accuracy"]["mean"] for side in (self.before, self.after))
        return f"from {was:.0%} to {now:.0%} ({with_margin(self.after['accuracy_change'], '+z.0f', 100)} points)"


def verdict(results: Results) -> list[str]:
    tasks, lines = results["summary"]["tasks"], list(outcome(results))
    if not results["after"] and (able := {name: task for name, task in tasks.items() if task["able"]}):
        reach = ", ".join(f"{effective(task, task['before'])} for {name}" for name, task in able.items())
        lines.append(f"Effective context in tokens: {reach}. {contexts(results)}".strip())
    for index, side in enumerate(variants(results)):
        cells = _cells(tasks, index)
        losses = [text for _, text in sorted(_losses(results, side, cells), key=lambda loss: -loss[0])]
        parts = [
            _prompts(results, index),
            *losses,
            *_own_doubts(results["before"], side),
            _doubt(cells),
            _price(results, side, cells),
            comparison(results, side),
            _shrinking(tasks, index),
            _perplexity(results, side) if sign(perplexity_change(results["before"], side)) <= 0 else "",
            _pattern(side),
        ]
        text = [part for part in parts if part]
        lines += text if len(variants(results)) == 1 else [f"{side['name']}: {' '.join(text)}"]
    return [*lines, *_serving(results), *_caveats(results)]


def _prompts(results: Results, index: int) -> str:
    if not (every := results["summary"].get("prompts")):
        return ""
    own, beside = every["variants"][index], yardsticks(results)
    others = "; ".join(f"{name}: {figures['top1']:.1%}" for name, figures in beside.items())
    text = (
        f"On your {counted(own['count'], 'prompt')}, {with_margin(figure(own, 'top1'), '.1f', 100)}% of reply tokens "
        f"keep the original's likeliest token{f' ({others})' * bool(others)}, and KL is "
        f"{with_margin(figure(own, 'kl'), '.2g')} nats. "
        f"Every token is the same for {own['unchanged']:,} of the replies."
    )
    if (far := own["beyond_window"]) is None:
        return f"{text} No prompt left the window, so they say nothing about it."
    inside = f" {counted(own['within_window'], 'prompt')} never left the window; the others keep {far['top1']:.1%}."
    return text + (inside if own["within_window"] else " Every prompt left the window.")


def yardsticks(results: Results) -> dict[str, Record]:
    """The agreement on the user's prompts that is left after changes which most people accept."""
    every = results["summary"]["prompts"]
    rivals = {side["name"]: figures for side, figures in zip(results["rivals"], every["rivals"], strict=True)}
    return ({"bfloat16": every["precision"]} if every["precision"] else {}) | rivals


def _cells(tasks: Record, index: int) -> list[Cell]:
    return [
        Cell(name, task["able"], select(task["before"]["lengths"], length=after["length"])[0], after)
        for name, task in tasks.items()
        for after in task["variants"][index]["lengths"]
        if after["accuracy_change"]
    ]


def _losses(results: Results, side: Record, cells: list[Cell]) -> Iterator[tuple[float, str]]:
    """The significant ones, each with the share that is lost."""
    if lost := sorted((cell for cell in cells if cell.is_loss), key=lambda cell: cell.severity, reverse=True):
        worst, others = lost[0], list(dict.fromkeys(cell.task for cell in lost if cell.task != lost[0].task))
        text = (
            f"Worst significant loss in the grid: {worst.task} at {worst.after['length']:,} tokens, where accuracy "
            f"goes {worst.accuracy} and log P changes by {with_margin(worst.after['log_prob_change'], '+.2f')}."
        )
        text += f" Also significant: {', '.join(others)}." * bool(others)
        yield worst.severity[0] / (worst.before["accuracy"]["mean"] or 1), text
    for metric in harness_losses(results["before"], side):
        yield 1 - metric.kept, f"{metric.name} worsens {_scores(metric)}."
    if sign(change := perplexity_change(results["before"], side)) > 0:
        yield 1 - math.exp(-change["mean"]), _perplexity(results, side)


def _scores(metric: Metric) -> str:
    return f"from {metric.was['value']:.4g} to {metric.now['value']:.4g}"


def _own_doubts(before: Record, side: Record) -> Iterator[str]:
    """What the user's lm-eval tasks leave open."""
    for task in own_tasks(before):
        if not (found := metrics(before, side, task)) and before["tasks"][task]["samples"]:
            yield f"The unpatched model has no score on {task} that could show a loss."
        for metric in found:
            if metric.kept < 1 and not metric.is_loss and not fits_window(side, task):
                yield f"{metric.name} goes {_scores(metric)}; the samples neither show a loss nor rule one out."


def _doubt(cells: list[Cell]) -> str:
    """What the grid leaves open, where it shows no loss."""
    if not any(cell.after["questions_beyond_window"] for cell in cells):
        return "No needle lay beyond the window, so the grid says nothing about what is lost."
    if any(cell.is_loss for cell in cells):
        return ""
    if all(cell.after["retained"] is None for cell in cells):
        return "The unpatched model does too badly beyond the window for the grid to show what the patch loses."
    changes = [(cell.after["accuracy_change"], cell) for cell in cells if cell.able]
    if any(change["margin"] is None for change, _ in changes):
        return "One sample gives no interval, so the grid can neither show a loss nor rule one out."
    room, cell = max(((change["margin"] - change["mean"], cell) for change, cell in changes), key=lambda x: x[0])
    if room <= 0:
        return "Accuracy in the grid is significantly higher at every length."
    return (
        f"No loss in the grid is significant, but the samples leave room for one of {math.ceil(min(room, 1) * 100)} "
        f"points ({cell.task} at {cell.after['length']:,} tokens); more --samples narrow that."
    )


def _price(results: Results, side: Record, cells: list[Cell]) -> str:
    """The saving, with the quality at the same length."""
    length = longest(results)
    # In the checkpoint's dtype where that is known, since a rounded cache looks smaller beside float32.
    sizes = [[each["bytes"] for each in select(one["cache_bytes"], length=length)] for one in (side, results["before"])]
    own, whole = (each[0] for each in sizes) if all(sizes) else (side["kv_bytes"], results["before"]["kv_bytes"])
    there = [cell for cell in cells if cell.able and cell.after["length"] == length]
    scores = [f"{cell.accuracy} on {cell.task}" for cell in sorted(there, key=lambda x: x.severity, reverse=True)]
    quality = f"accuracy goes {', '.join(scores)}" if there else "no task could measure the quality"
    saving = f"the KV cache takes {own / whole:.0%} of the memory, and " if own and whole else ""
    return f"At {length:,} tokens {saving}{quality}."


def _perplexity(results: Results, side: Record) -> str:
    change = perplexity_change(results["before"], side)
    centre, margin = change["mean"], change["margin"]
    span = (
        "no interval" if margin is None else f"{math.expm1(centre - margin):+.1%} to {math.expm1(centre + margin):+.1%}"
    )
    return f"Perplexity on {results['settings']['text']} changes by {math.expm1(centre):+z.1%} ({span})."


def _pattern(side: Record) -> str:
    if not (pattern := side["pattern"]):
        return "Full attention."
    full, shape = sum(map(len, pattern["full_heads"].values())), side["shape"]
    heads = sum(shape.get("stored_heads", [shape["kv_heads"]] * shape["softmax_layers"]))
    rounded = f", in {pattern['kv_dtype']}" if full and pattern.get("kv_dtype") else ""
    kept = f"{full} of {heads} KV heads keep full attention{rounded}"
    return f"Window {pattern['window']}, {pattern['sinks']} sinks; {kept}."


def effective_change(task: Record, figures: Record) -> tuple[int, bool]:
    """Whether the effective context grows (1) or shrinks (-1), and whether the intervals carry that.

    A gain needs every added length to be significantly better, or to lie past what the unpatched model takes.
    """
    was, now = task["before"]["effective_context"] or 0, figures["effective_context"] or 0
    changes = [
        cell["accuracy_change"] for cell in figures["lengths"] if min(was, now) < cell["length"] <= max(was, now)
    ]
    if now > was:
        return 1, all(change is None or sign(change) > 0 for change in changes)
    return -(now < was), any(sign(change) < 0 for change in changes)


def _shrinking(tasks: Record, index: int) -> str:
    less = []
    for name, task in tasks.items():
        direction, is_clear = effective_change(task, after := task["variants"][index])
        if direction < 0:
            doubt = "" if is_clear else ", within noise"
            less.append(f"{name} ({effective(task, task['before'])} to {effective(task, after)}{doubt})")
    return f"The effective context shrinks for {', '.join(less)}." if less else ""


def _count(requests: float) -> str:
    return f"{requests:,.{int(requests < 100)}f}"


def _serving(results: Results) -> Iterator[str]:
    if serving := results.get("serving"):
        rivals = zip(results["rivals"], serving["rivals"], strict=True)
        others = "".join(f", {_count(count)} with a plain {rival['name']}" for rival, count in rivals)
        yield (
            f"On {serving['ranks']} x {size(serving['card_bytes'])}, vLLM has room for {_count(serving['after'])} "
            f"requests of {serving['length']:,} tokens at once, against {_count(serving['before'])} for the "
            f"original{others}."
        )


def _caveats(results: Results) -> Iterator[str]:
    tasks, before, settings = results["summary"]["tasks"], results["before"], results["settings"]
    if unable := [name for name, task in tasks.items() if not task["able"] and task["short_length"]]:
        yield f"The unpatched model cannot do {', '.join(unable)} at all, so accuracy cannot show a loss there."
    if unfit := [name for name, task in tasks.items() if not task["short_length"]]:
        yield f"No length was long enough to hold {', '.join(unfit)}."
    if over := [n for n in settings["lengths"] if before["limit"] and n > before["limit"]]:
        yield f"The unpatched model cannot take {', '.join(f'{n:,}' for n in over)} tokens."
    if results["after"] and settings["text"] == OWN_SAMPLES:
        yield "Real documents lean more on distant text, so expect more perplexity on them; --data measures it."
    if settings.get("weights"):
        yield f"Every model was measured on {settings['weights']} weights."
    for task, values in before["tasks"].items():
        if within := [side for side in variants(results) if fits_window(side, task)]:
            which = "" if len(variants(results)) == 1 else f" of {', '.join(side['name'] for side in within)}"
            yield f"Every sample of {task} fits in the window{which}, so it says nothing about the window."
        if cut := values["longer_than_max_length"]:
            yield f"{cut} samples of {task} were cut or split at {values['max_length']:,} tokens, in every run."


def effective(task: Record, figures: Record) -> str:
    if not task["able"]:
        return "cannot do the task" if task["short_length"] else "does not fit"
    lengths, found = [each["length"] for each in figures["lengths"]], figures["effective_context"]
    if found is None:
        return f"under {lengths[0]:,}" if lengths else "not measured"
    return f"{found:,}" + "+" * (found == lengths[-1])


def contexts(results: Results) -> str:
    advertised, trained = (results["model"][f"{kind}_context"] for kind in ("advertised", "trained"))
    if not advertised:
        return ""
    return f"The config advertises {advertised:,} tokens; it was trained to {trained:,} before any RoPE scaling."
