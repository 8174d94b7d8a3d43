"""Ranks, blocks and the requests that they hold."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import hf_swa
from hf_swa import LayerSpec, Pattern
from hf_swa.spec.layers import resolve
from hf_swa.spec.paging import FULL_BLOCKS, WINDOW_BLOCKS, Demand, blocks_held, plan_groups
from hf_swa.spec.pattern import Rule
from hf_swa.spec.ranks import place
from hf_swa.spec.serving import Card
from hf_swa.spec.sizes import KVShape

from ..commands.test_commands import run

LLAMA_8B = KVShape([LayerSpec(None, 32, 8, 128, 128)] * 32, 2)


def pattern_of(chosen, window=4096, kv_dtype=None):
    return Pattern(window, 4, {layer: [head for at, head in chosen if at == layer] for layer in range(32)}, kv_dtype)


def scattered(seed, count=64):
    return random.Random(seed).sample([(layer, head) for layer in range(32) for head in range(8)], count)


@given(st.integers(0, 1000), st.integers(0, 256), st.sampled_from([1, 2, 4, 8, 16]))
def test_every_head_has_a_rank_and_a_slot_with_room(seed, count, ranks):
    pattern = pattern_of(scattered(seed, count))
    placement = place(resolve(pattern, LLAMA_8B.layers), ranks)
    assert all(sorted(shards) == list(range(ranks)) for shards in placement.shards)
    full = set()
    for rule, rooms in placement.slots().items():
        for rank in range(ranks):
            tenants = placement.tenants(rank, rule)
            assert all(len(heads) <= rooms[slot] for slot, (_, heads) in enumerate(tenants))
            full |= {
                (layer, placement.shards[layer][rank] * 8 // ranks + head)
                for layer, heads in tenants * (rule.window is None)
                for head in heads
            }
    assert full == set(scattered(seed, count))


@given(st.lists(st.integers(1, 8), min_size=1, max_size=40), st.lists(st.integers(1, 8), min_size=1, max_size=40))
def test_every_slot_is_in_one_group(full, windowed):
    demands = [Demand(Rule(None), full, FULL_BLOCKS), Demand(Rule(64, 4), windowed, WINDOW_BLOCKS)]
    groups = plan_groups(demands, 4096)
    for rule, slots, *_ in demands:
        assert sorted(n for group in groups if group.rule == rule for n in group.slots) == list(range(len(slots)))


@given(st.integers(1, 40), st.integers(0, 40), st.integers(1, 40), st.integers(1, 200))
def test_blocks_held_bounds_what_any_step_needs(window, sinks, chunk, length):
    def needed(start):
        tokens = {*range(min(sinks, length)), *range(max(start - window + 1, 0), min(start + chunk, length))}
        return len({token // 16 for token in tokens})

    assert max(map(needed, range(length))) <= blocks_held(Rule(window, sinks), 16, length, chunk)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "chosen",
    [
        scattered(0),
        scattered(1),
        [(n, head) for n in range(32) for head in (0, 1)],
        [(n // 8, n % 8) for n in range(64)],
    ],
    ids=["scattered", "scattered again", "the first two of each layer", "whole layers"],
)
def test_a_quarter_of_full_heads_holds_more_on_any_ranks(ranks, chosen):
    card = Card(80 * 2**30, ranks, 16 * 10**9)
    before, after = (card.requests(LLAMA_8B, "llama", pattern, 2**17) for pattern in (None, pattern_of(chosen)))
    assert after / before > 0.9 * 2**17 / (0.25 * 2**17 + 0.75 * 4100)


def test_inspect_prints_the_requests(tmp_path, capsys):
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    LlamaConfig(**sizes, max_position_embeddings=2**17, dtype="bfloat16").save_pretrained(tmp_path)
    options = {"window": 4096, "full": 0.25, "card_memory": "80GiB", "ranks": 8}
    requests = hf_swa.inspect(tmp_path, **options)["serving"]["requests"]
    assert requests["before"] == pytest.approx((0.9 * 80 - 14.96 / 8) / 2, rel=0.01)
    assert run("inspect", tmp_path, **options) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if "Requests in vLLM on 8 x 80.0 GiB" in line)
    assert line.split()[-2:] == [f"{requests[side]:.1f}" for side in ("before", "after")]
    for bad, message in (
        ({"ranks": 3}, "do not divide among 3 ranks"),
        ({"card_memory": None}, "ranks needs card_memory"),
    ):
        with pytest.raises(hf_swa.InputError, match=message):
            hf_swa.inspect(tmp_path, **options | bad)
