"""Chunked prefill and depth pruning change the work, never the result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

from hf_swa.runtime import prefill

from ..cache.test_cache import feed
from ..tiny import DEVICE, close, left_padded, pair, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "chunk_tokens", lambda _: 4)
    monkeypatch.setattr(prefill, "MIN_COLUMNS", 1)


def tokens_per_layer(model, *args, **kwargs):
    seen = []
    for layer in model.model.layers:
        seen.append(sizes := [])
        layer.self_attn.k_proj.register_forward_hook(lambda _, x, __, sizes=sizes: sizes.append(x[0][..., 0].numel()))
    model(*args, **kwargs)
    return [list(sizes) for sizes in seen]


@given(
    window=st.integers(1, 7),
    sinks=st.integers(0, 6),
    full_heads=st.sampled_from([{}, {}, {0: [1]}, {1: [0, 2]}, {2: [3]}]),
    family=st.sampled_from(["llama", "gpt2"]),
    lengths=st.lists(st.integers(8, 60), min_size=1, max_size=3),
    cached=st.sampled_from([0, 0, 1, 4, 20]),
    keep=st.integers(1, 6),
)
def test_logits_cache_and_rollback_equal_reference(window, sinks, full_heads, family, lengths, cached, keep):
    model, reference = pair(family, window, sinks, full_heads=full_heads)
    ids, mask = left_padded(lengths)
    cache, past = DynamicCache(), tokens(len(ids), cached, seed=1)
    if cached:
        model(past, past_key_values=cache)
    mask = torch.cat([torch.ones_like(past), mask], 1)
    logits = model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=keep).logits
    cache.crop(-3)
    more = tokens(len(ids), 4, seed=2)
    later = feed(model, more, cache)
    for row, text in enumerate(torch.cat([past, ids], 1)):
        text = text[mask[row].bool()]
        close(logits[row], reference.logits(text)[-keep:])
        close(later[row], reference.logits(torch.cat([text[:-3], more[row]]))[-4:])


@pytest.mark.parametrize("lengths", [(30, 40), (40, 2), (9, 9, 1)])
def test_packed_and_right_padded_rows(lengths):
    model, reference = pair()
    ids = tokens(1, sum(lengths) + 2)
    positions = torch.cat([torch.arange(n) for n in (*lengths, 2)])[None].to(DEVICE)
    mask = torch.arange(sum(lengths) + 2, device=DEVICE)[None] < sum(lengths)
    out = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=6, use_cache=False)
    expected = torch.cat([reference.logits(document) for document in ids[0, :-2].split(lengths)])
    close(out.logits[0, :4], expected[-4:])
    assert out.past_key_values is None


def test_work_stops_growing_past_the_receptive_field():
    short, long = (tokens_per_layer(pair(window=8)[0], tokens(1, n), logits_to_keep=1) for n in (100, 2000))
    assert short == long
    assert 30 > sum(long[0]) > sum(long[1]) > sum(long[2])
    assert max(map(max, long)) <= 4


def test_a_hybrid_is_pruned_above_its_last_full_head():
    work = tokens_per_layer(pair(full_heads={1: [0]})[0], tokens(1, 200), logits_to_keep=1)
    assert [sum(sizes) for sizes in work[:2]] == [200, 200]
    assert sum(work[2]) < 20


def test_padding_costs_nothing():
    ids, mask = left_padded([200, 20])
    work = tokens_per_layer(pair(full_layers=[2])[0], ids, attention_mask=mask, logits_to_keep=1)
    assert sum(work[0]) == 220


@pytest.mark.parametrize("options", [{}, {"logits_to_keep": 1, "output_hidden_states": True}, "indices", "grad"])
def test_it_is_off_when_more_than_the_last_logits_are_wanted(options):
    special = {"indices": {"logits_to_keep": torch.tensor([3, 50], device=DEVICE)}, "grad": {"logits_to_keep": 1}}
    with torch.set_grad_enabled(options == "grad"):
        options = special[options] if isinstance(options, str) else options
        assert tokens_per_layer(pair()[0], tokens(1, 100), **options) == [[100]] * 3
