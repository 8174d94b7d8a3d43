"""`inspect`: what a pattern does to a model, from its config alone."""

import os
from json import dumps
from typing import Any

from ..console import columns
from ..errors import InputError, UnsupportedError
from ..hub.source import read_config
from ..models.context import contexts, rope_scaling
from ..models.inspection import model_spec
from ..models.parts import is_encoder
from ..models.spec import ModelSpec
from ..planning.footprint import Footprint, kv_shape, stored_dtype
from ..spec.budget import Scores
from ..spec.layers import own_groups
from ..spec.pattern import Layers, Pattern, Rule, receptive_field
from ..spec.serving import Card
from ..spec.sizes import KVShape, size
from .options import Options
from .patterns import asks_for_pattern, requested_pattern

PICTURE = 24


def inspect(model: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """The context, attended pairs, receptive field and KV bytes at `length` tokens, before and after the pattern."""
    given, config = Options.of("inspect", options), read_config(os.fspath(model))
    advertised, trained = contexts(config)
    facts = {
        "model_type": config.model_type,
        "advertised_context": advertised,
        "trained_context": trained,
        "rope_scaling": rope_scaling(config),
    }
    if is_encoder(config):
        raise InputError("inspect describes causal language models, and this is an encoder")
    asks = asks_for_pattern(given, config)
    try:
        spec = model_spec(config)
    except UnsupportedError as error:
        if asks:
            raise
        return facts | {"unsupported": str(error)}
    length, kv = given.length or advertised or 0, kv_shape(spec, config)
    facts |= {
        "layers": spec.softmax_layers,
        "kv_heads": max(kv.heads),
        "stored_heads": kv.heads,
        "length": length,
        "before": _figures(spec, kv, own_groups(spec.layers), length),
    }
    if not asks:
        return facts | _serving(given, config, kv, length, {"before": None})
    pattern, budget = requested_pattern(given, config, spec, calibrates=False)
    if budget:
        pattern = budget.choose(Scores.read(given.scores, kv, given.unit) if given.scores else None)
    facts |= _serving(given, config, kv, length, {"before": None, "after": pattern})
    return facts | {
        "window": pattern.window,
        "kv_dtype": pattern.kv_dtype,
        "sinks": pattern.sinks,
        "full_heads": pattern.num_full_heads,
        "full_head_pairs": Rule(None).pairs(length),
        "windowed_head_pairs": Rule(pattern.window, pattern.sinks).pairs(length),
        "after": _figures(spec, kv.patched, spec.resolve(pattern), length)
        | {"allocated_kv_bytes": kv.allocated(pattern, length)},
        "mask": _picture(pattern, length),
    }


def run(json: bool, **arguments: Any) -> str:
    facts = inspect(**arguments)
    return dumps(facts, indent=1) if json else _as_text(facts)


def _figures(spec: ModelSpec, kv: KVShape, layers: Layers, length: int) -> dict[str, Any]:
    return {
        "pairs": sum(len(heads) * rule.pairs(length) for groups in layers for rule, heads in groups),
        "receptive_field": None if spec.is_recurrent else receptive_field(tuple(filter(None, layers))),
        "kv_bytes": kv.seen(layers, length),
    }


def _serving(given: Options, config: Any, kv: KVShape, length: int, sides: dict[str, Pattern | None]) -> dict[str, Any]:
    """The requests that vLLM holds at once."""
    if given.card_memory is None:
        if given.ranks:
            raise InputError("ranks needs card_memory, as in --card-memory 80GiB")
        return {}
    card = Card(given.card_memory, given.ranks or 1, Footprint(config, stored_dtype(config)).weights)
    requests = {side: card.requests(kv, config.model_type, pattern, length) for side, pattern in sides.items()}
    return {"serving": {"card_bytes": card.memory, "ranks": card.ranks, "cache_bytes": card.room, "requests": requests}}


def _picture(pattern: Pattern, length: int) -> list[str]:
    """A row for each stretch of queries: # where they see some key of a stretch, . where only a full head does."""
    count = min(length, PICTURE)
    edges = [length * index // count for index in range(count + 1)]
    return [
        "".join(
            "#" if edges[row] - (edges[column + 1] - 1) < pattern.window or edges[column] < pattern.sinks else "."
            for column in range(row + 1)
        )
        for row in range(count)
    ]


def _as_text(facts: dict[str, Any]) -> str:
    def number(value: int | None, otherwise: str) -> str:
        return f"{value:,}" if value else otherwise

    scaling = ", ".join(f"{key}={value}" for key, value in (facts["rope_scaling"] or {}).items()) or "none"
    rows = [
        ["Advertised context", number(facts["advertised_context"], "not stated")],
        ["Trained context, before RoPE scaling", number(facts["trained_context"], "not stated")],
    ]
    parts = [f"{columns(rows)}\nRoPE scaling: {scaling}"]
    if "unsupported" in facts:
        return "\n\n".join([*parts, f"It cannot be patched: {facts['unsupported']}."])
    both = [facts[side] for side in ("before", "after") if side in facts]
    rows = [
        [f"At {facts['length']:,} tokens", *["Before", "After"][: len(both)]],
        ["Attended pairs, all KV heads", *(f"{side['pairs']:,}" for side in both)],
        ["Receptive field", *(number(side["receptive_field"], "whole text") for side in both)],
        ["KV cache", *(size(side["kv_bytes"]) for side in both)],
    ]
    if serving := facts.get("serving"):
        cards = f"{serving['ranks']} x {size(serving['card_bytes'])}"
        rows.append([f"Requests in vLLM on {cards}", *(f"{count:,.1f}" for count in serving["requests"].values())])
    if "after" not in facts:
        return "\n\n".join([*parts, columns(rows), "Give --window to see what a pattern changes."])
    rows.insert(1, ["Attended pairs, one head", f"{facts['full_head_pairs']:,}", f"{facts['windowed_head_pairs']:,}"])
    heads = f"{facts['full_heads']} of {sum(facts['stored_heads'])} KV heads full"
    heads += f", in {facts['kv_dtype']}" if facts["kv_dtype"] else ""
    legend = "The mask, with queries down and keys across. # is seen; . is seen only by full heads:"
    picture = "\n".join("  " + " ".join(row) for row in facts["mask"])
    title = f"Window {facts['window']:,}, {facts['sinks']} sinks, {heads}.\n{columns(rows)}"
    return "\n\n".join([*parts, title, f"{legend}\n{picture}"])
