"""The cache, driven by hand."""

import copy
import gc
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache

import hf_swa

from ..runtime.test_masks import patterns
from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


def allocated_bytes(root):
    """The storage behind every tensor that the object can reach."""
    seen, storages, todo = set(), {}, [root]
    while todo:
        item = todo.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
            else:
                todo += gc.get_referents(item)
    return sum(storages.values())


def feed(model, ids, cache, size=1):
    return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(size, 1)], 1)


@pytest.mark.parametrize("how", ["forward", "decode", "generate", "lookup"])
@pytest.mark.parametrize(("full", "full_count"), [({}, 0), (HYBRID, 8)])
def test_a_windowed_head_stores_only_sinks_window_and_a_little_room(how, full, full_count):
    model, ids = pair(window=32, sinks=4, **full)[0], tokens(1, 320)
    cache = DynamicCache()
    if how == "forward":
        cache = model(ids, use_cache=True).past_key_values
    elif how == "decode":
        feed(model, ids, cache)
    else:
        extra = {"prompt_lookup_num_tokens": 30} if how == "lookup" else {}
        cache = model.generate(ids[:, :200], max_length=321, return_dict_in_generate=True, **extra).past_key_values
    entry = 2 * 8 * 4  # a key and a value, of 8 float32 each
    assert cache.get_seq_length() == 320
    assert 0 <= allocated_bytes(cache) - cache.nbytes < 1024  # the counts, and where each head starts
    assert (
        0
        <= cache.nbytes / entry - ((12 - full_count) * 36 + full_count * 320)
        <= (12 - full_count) * 6 + full_count * 64
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("prompt", [1, 2, 5, 6, 7, 8, 9, 10])
def test_decoding_without_position_ids_from_each_boundary(family, prompt):
    model, reference = pair(family, window=6, sinks=3)
    ids = tokens(1, 70)
    first = model(ids[:, :prompt])
    close(
        torch.cat([first.logits, feed(model, ids[:, prompt:], first.past_key_values)], 1)[0], reference.logits(ids[0])
    )


@given(
    patterns,
    st.sampled_from(["llama", "gpt2"]),
    st.lists(
        st.tuples(st.sampled_from([1, 1, 2, 5, 13]), st.integers(0, 6), st.integers(0, 2)), min_size=2, max_size=9
    ),
    st.integers(0, 8),
)
def test_any_chunking_padding_and_rollback_equals_reference(pattern, family, calls, record_from):
    """Each call has a size, some left padding in the second row, and some columns taken back afterwards."""
    model, reference = pair(family, **pattern)
    cache = model(tokens(2, 1)).past_key_values
    ids, mask, logits = tokens(2, 1), tokens(2, 1) > 0, model(tokens(2, 1)).logits
    for seed, (size, padding, back) in enumerate(calls):
        if recording := seed >= record_from:
            cache.activate_past_recording()
        new = tokens(2, size, seed=seed)
        real = torch.arange(size, device=DEVICE) >= torch.tensor([[0], [padding]], device=DEVICE)
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, real], 1)
        logits = torch.cat([logits, model(new, attention_mask=mask, past_key_values=cache).logits], 1)
        back = min(back * (6 if recording else 1), size)
        cache.crop(-back)
        ids, mask, logits = (x[:, : x.shape[1] - back] for x in (ids, mask, logits))
    for row, real, got in zip(ids, mask, logits, strict=True):
        close(got[real], reference.logits(row[real]))


@pytest.mark.parametrize("size", [1, 4, 30])
def test_a_new_document_can_start_in_a_cached_row(size):
    model, reference = pair(**HYBRID)
    ids, cache = tokens(1, 37), DynamicCache()
    positions = torch.cat([torch.arange(n) for n in (14, 3, 20)])[None].to(DEVICE)
    parts = zip(ids.split(size, 1), positions.split(size, 1), strict=True)
    logits = torch.cat([model(x, position_ids=p, past_key_values=cache).logits[0] for x, p in parts])
    close(logits, torch.cat([reference.logits(document) for document in ids[0].split([14, 3, 20])]))
    with pytest.raises(hf_swa.RollbackError, match="earlier packed document"):
        cache.crop(-20)


def test_rolling_back_past_the_ring_is_refused_and_loses_nothing():
    model, reference = pair()
    ids = tokens(1, 40)
    cache = model(ids[:, :30]).past_key_values
    cache.crop(-2)
    with pytest.raises(hf_swa.RollbackError, match="activate_past_recording"):
        cache.crop(-2)
    close(feed(model, ids[:, 28:], cache)[0], reference.logits(ids[0])[28:])


def test_rows_can_be_copied_selected_and_reset():
    model, reference = pair(**HYBRID)
    ids, mask = left_padded([20, 9])
    original = model(ids, attention_mask=mask).past_key_values
    cache = copy.deepcopy(original)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 2, 0]))
    more = tokens(3, 10, seed=1)
    logits = feed(model, more, cache)
    close(logits[1], reference.logits(torch.cat([ids[1, 11:], more[1]]))[9:])
    close(logits[2], reference.logits(torch.cat([ids[0], more[2]]))[20:])
    assert (original.get_seq_length(), original.batch_size) == (20, 2)
    cache.reset()
    close(feed(model, more[:1], cache)[0], reference.logits(more[0]))


def test_a_cache_moves_between_grad_modes():
    model, reference = pair()
    ids, cache, logits = tokens(1, 40), DynamicCache(), []
    modes = torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad
    for mode, part in zip(modes, ids.split(10, 1), strict=True):
        with mode():
            logits.append(feed(model, part, cache)[0].detach())
    close(torch.cat(logits), reference.logits(ids[0]))
    assert copy.deepcopy(cache).get_seq_length() == 40


@pytest.mark.parametrize("shared", [0, 6000, 2**29])
def test_layers_share_stores_up_to_a_size_as_they_grow(shared, monkeypatch):
    monkeypatch.setattr("hf_swa.cache.stores.SHARED_BYTES", shared)
    (model, reference), ids, cache = pair(full_heads={2: [2]}), tokens(1, 90), DynamicCache()
    close(feed(model, ids, cache)[0], reference.logits(ids[0]))
    assert len(cache.stores.each()) == {0: 3, 6000: 2, 2**29: 1}[shared]


def test_the_layers_keys_and_values_can_be_read_as_in_a_stock_cache():
    model, (ids, mask) = pair(config={"num_hidden_layers": 1}, full_heads={0: [1]})[0], left_padded([20, 5])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    stock = tiny(num_hidden_layers=1)(ids, attention_mask=mask, position_ids=positions).past_key_values.layers[0]
    cache = model(ids[:, :-2], attention_mask=mask[:, :-2]).past_key_values
    feed(model, ids[:, -2:], cache)
    held = mask[:, None, :, None].repeat(1, 4, 1, 1)
    held[0, [0, 2, 3], 2:16] = 0
    close((cache.layers[0].keys, cache.layers[0].values), (stock.keys * held, stock.values * held))
    pins = torch.arange(20, device=DEVICE)[None] == 9
    windowed = pair()[0](ids[:1], global_attention_mask=pins).past_key_values
    close(windowed.layers[0].keys, tiny()(ids[:1]).past_key_values.layers[0].keys[:, :, [0, 1, 9, 16, 17, 18, 19]])
    assert (len(windowed.layers), windowed.is_sliding, cache.is_sliding) == (3, [True] * 3, [False])


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_static_cache_keeps_its_tensors_rolls_back_and_knows_its_end(family):
    (model, reference), (ids, mask) = pair(family, **HYBRID), left_padded([30, 21])
    cache = StaticCache(model.config, 32)
    for _ in range(2):
        model(ids[:, :20], attention_mask=mask[:, :20], past_key_values=cache)
        feed(model, tokens(2, 2, seed=1), cache)
        addresses = [x.data_ptr() for x in (*cache.state, cache.stores.each()[0].entries)]
        cache.crop(-2)
        close(feed(model, ids[:, 20:], cache)[1], reference.logits(ids[1, 9:])[-10:])
        with pytest.raises(ValueError, match="static cache is full"):
            model(ids[:, :3], past_key_values=cache)
        assert (cache.get_seq_length(), cache.get_max_length()) == (30, 32)
        cache.reset()
        assert addresses == [x.data_ptr() for x in (*cache.state, cache.stores.each()[0].entries)]


def test_a_step_obeys_a_mask_that_hides_the_end_of_a_row():
    (model, reference), ids = pair(**HYBRID), tokens(2, 21)
    cache, mask = model(ids[:, :20]).past_key_values, torch.ones_like(ids)
    mask[1, 18:20] = 0
    logits = model(ids[:, 20:], attention_mask=mask, past_key_values=cache).logits[:, 0]
    close(logits, torch.stack([reference.logits(row[real > 0])[-1] for row, real in zip(ids, mask, strict=True)]))


def test_caches_that_cannot_be_honoured_are_refused():
    model, ids = pair()[0], tokens(1, 20)
    filled, ours = tiny()(ids).past_key_values, model(ids).past_key_values
    with pytest.raises(hf_swa.UnsupportedError, match="already filled DynamicCache"):
        model(ids, past_key_values=filled)
    assert type(filled) is DynamicCache
    with pytest.raises(hf_swa.UnsupportedError, match="offloaded_static"):
        model.generate(ids, max_new_tokens=2, cache_implementation="offloaded_static")
    with pytest.raises(hf_swa.UnsupportedError, match="unpatched"):
        tiny()(ids, past_key_values=ours)
    with pytest.raises(ValueError, match="another pattern"):
        pair(window=5)[0](ids, past_key_values=ours)
    with pytest.raises(ValueError, match="holds 1 rows"):
        model(tokens(2, 1), past_key_values=ours)
    with pytest.raises(ValueError, match="disagrees with the cache"):
        model(ids[:, :1], past_key_values=ours, attention_mask=torch.arange(21, device=DEVICE)[None] != 5)


def test_a_failed_call_leaves_the_cache_whole_or_marks_it():
    model, reference = pair()
    ids = tokens(1, 21)
    cache = model(ids[:, :20]).past_key_values

    def fail(*_):
        raise MemoryError

    with model.model.embed_tokens.register_forward_hook(fail), pytest.raises(MemoryError):
        model(ids, past_key_values=cache)
    close(model(ids[:, 20:], past_key_values=cache).logits[0], reference.logits(ids[0])[20:])
    with model.model.layers[1].register_forward_hook(fail), pytest.raises(MemoryError):
        model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="call that failed"):
        model(ids, past_key_values=cache)
