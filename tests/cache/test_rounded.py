"""Full heads with a `kv_dtype`: every path against the dense reference, and the memory that they take."""

import copy
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import hf_swa
from eval.miniatures import miniature
from hf_swa.kernels import packed, rounding
from hf_swa.planning.footprint import kv_shape
from hf_swa.spec.rounding import BITS

from ..peaks import Peak
from ..reference import Reference, round_trip
from ..runtime.test_compile import LOGITS, check_generated, compiled_decode
from ..runtime.test_encoders import encoder
from ..runtime.test_training import gradients
from ..stock_reference import reference_logits
from ..tiny import DEVICE, HYBRID, NATIVE, close, left_padded, stock, tiny, tokens
from .test_cache import allocated_bytes, feed

formats = st.sampled_from(list(BITS))


class Rounding:
    """The reference's. A last bit can move a number to the next code, so it rounds the patched model's own vector
    where that agrees with the reference's."""

    def __init__(self, monkeypatch):
        self.seen, pack = [], rounding._pack
        monkeypatch.setattr(rounding, "_pack", lambda x, name: self.seen.append(x.detach().clone()) or pack(x, name))

    def to(self, kv_dtype):
        self.seen.clear()

        def nearby_round_trip(x):
            ours = x.detach().flatten(0, -2).double()
            width = x.shape[-1]  # the patched model pads a narrower value
            seen = torch.cat([y.flatten(0, -2)[:, :width] for y in self.seen if y.shape[-1] >= width]).double()
            distance, nearest = torch.cdist(ours, seen).min(1, keepdim=True)
            ours = torch.where(distance < 1e-3 * ours.norm(dim=1, keepdim=True), seen[nearest[:, 0]], ours)
            return round_trip(ours, kv_dtype).view(x.shape) + (x - x.detach())

        return nearby_round_trip

    def pair(self, kv_dtype, family="llama", window=4, sinks=2, config=None, full=HYBRID):
        model = tiny(family, **config) if config else copy.deepcopy(stock(family))
        reference = Reference(model, window, sinks, **full, native=NATIVE.get(family), rounding=self.to(kv_dtype))
        return hf_swa.patch(model, window=window, sinks=sinks, kv_dtype=kv_dtype, **full), reference


@pytest.fixture
def both(monkeypatch):
    """With blocks of a few slots."""
    monkeypatch.setattr(packed, "_block_slots", lambda *_: 7)
    return Rounding(monkeypatch)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    formats,
    st.sampled_from(["llama", "gpt2", "gemma2", "phi3"]),  # the last two have soft-capping, and a window of their own
    st.integers(1, 9),
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 13]), st.integers(0, 6), st.integers(0, 6)), min_size=2, max_size=7),
)
def test_any_chunking_padding_and_rollback_equals_reference(both, no_grad, kv_dtype, family, window, calls):
    (model, reference), (ids, mask) = both.pair(kv_dtype, family, window), left_padded([9, 2])
    out = model(ids, attention_mask=mask)
    cache, logits, mask = out.past_key_values, out.logits, mask.bool()
    cache.activate_past_recording()
    for seed, (size, padding, back) in enumerate(calls, 1):
        new, real = tokens(2, size, seed=seed), torch.arange(size) >= torch.tensor([[0], [padding]])
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, real.to(DEVICE)], 1)
        logits = torch.cat([logits, model(new, attention_mask=mask, past_key_values=cache).logits], 1)
        cache.crop(-(back := min(back, size - 1)))
        ids, mask, logits = (x[:, : x.shape[1] - back] for x in (ids, mask, logits))
    for row, real, got in zip(ids, mask, logits, strict=True):
        close(got[real], reference.logits(row[real]))


@pytest.mark.parametrize("kv_dtype", BITS)
def test_training_on_packed_documents_with_pins(both, kv_dtype):
    (model, reference), ids = both.pair(kv_dtype), tokens(1, 40)
    positions = torch.arange(40, device=DEVICE)[None] % 22
    model.gradient_checkpointing_enable()
    logits = model.train()(ids, position_ids=positions, global_attention_mask=positions == 9).logits[0]
    expected = torch.cat([reference.logits(document, pins=(9,)) for document in ids[0].split(22)])
    close(logits, expected)
    close(gradients(model, logits.square().mean()), gradients(reference.model, expected.square().mean()))
    reference.rounding = None
    assert (logits[:22] - reference.logits(ids[0, :22], pins=(9,))).abs().max() > 0.05


@pytest.mark.parametrize("backend", ["auto", "portable", "triton"])
def test_generate_with_chunks_and_pins_on_every_back_end(both, no_grad, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    model, reference = both.pair("int4", config={"num_hidden_layers": 1}, full={"full_heads": {0: [0, 2]}})
    ids, mask = left_padded([21, 9])
    pins = torch.zeros_like(ids).index_fill(1, ids.new_tensor([15]), 1)
    options = {"attention_mask": mask, "global_attention_mask": pins, "prefill_chunk_size": 8, **LOGITS}
    out = hf_swa.set_backend(model, backend).generate(ids, max_new_tokens=3, **options)
    check_generated(out, reference, [21, 9], [(15,), (3,)])


def test_beams_drafts_and_a_document_that_starts_in_a_cached_row(both, no_grad):
    (model, reference), ids = both.pair("int4"), tokens(1, 12).repeat(1, 2)
    beams = {"max_new_tokens": 6, "num_beams": 3}
    assert model.generate(ids, **beams).equal(model.generate(ids, use_cache=False, **beams))
    assert model.generate(ids, max_new_tokens=8, prompt_lookup_num_tokens=5)[0].equal(reference.greedy(ids[0], 8))
    ids, cache, positions = tokens(1, 24), DynamicCache(), torch.arange(24, device=DEVICE)[None] % 13
    parts = zip(ids.split(8, 1), positions.split(8, 1), strict=True)
    logits = torch.cat([model(x, position_ids=p, past_key_values=cache).logits[0] for x, p in parts])
    close(logits, torch.cat([reference.logits(document) for document in ids[0].split(13)]))


@pytest.mark.parametrize(("name", "kv_dtype"), [("gemma4_text", "int4"), ("gpt_oss", "int4"), ("deepseek_v3", "int8")])
def test_shared_keys_learned_sinks_and_narrower_values(both, no_grad, name, kv_dtype):
    model, ids, rounded = miniature(name), tokens(1, 24).cpu(), both.to(kv_dtype)
    full = {n: [0] for n, layer in enumerate(hf_swa.model_spec(model).layers) if layer.stores}
    patched, cache = hf_swa.patch(copy.deepcopy(model), window=4, full_heads=full, kv_dtype=kv_dtype), DynamicCache()
    logits = torch.cat([feed(patched, ids[:, :20], cache, 10), feed(patched, ids[:, 20:], cache)], 1)
    close(logits[0], reference_logits(model, ids[0], 4, 4, full, rounded))


def test_compiled_training_and_static_steps(both):
    torch.compiler.reset()
    model, reference = both.pair("int4", config={"num_hidden_layers": 1}, full={"full_heads": {0: [1]}})
    ids, mask = left_padded([17, 6])
    out = model.generate(ids, attention_mask=mask, max_new_tokens=5, **compiled_decode("aot_eager"), **LOGITS)
    check_generated(out, reference, [17, 6])
    logits = torch.compile(model.train(), backend="aot_eager", fullgraph=True)(ids[:1]).logits[0]
    expected = reference.logits(ids[0])
    close(gradients(model, logits.square().mean()), gradients(reference.model, expected.square().mean()))


def test_a_gradient_reaches_the_tokens_after_a_cache_and_is_refused_beyond_it(both):
    (model, reference), ids = both.pair("int8"), tokens(1, 20)
    vectors, expected = (model.model.embed_tokens(ids).detach().requires_grad_() for _ in range(2))
    with torch.no_grad():
        cache = model(ids[:, :12]).past_key_values
    for given_vectors, start, past in ((vectors, 12, cache), (expected, 0, None)):
        model(inputs_embeds=given_vectors[:, start:], past_key_values=past).logits[:, -8:].square().mean().backward()
    close(vectors.grad[:, 12:], expected.grad[:, 12:])
    logits = model(ids[:, :3], past_key_values=cache).logits
    close(logits[0], reference.logits(torch.cat([ids[0], ids[0, :3]]))[20:])
    with pytest.raises(hf_swa.UnsupportedError, match="no gradient flows through a cache with a kv_dtype"):
        logits.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_as_near_to_float32_as_the_rounding_allows(no_grad, dtype):
    model, ids = hf_swa.patch(tiny(initializer_range=0.1), window=4, kv_dtype="int8", **HYBRID), tokens(2, 24)
    expected, cache = model(ids).logits, DynamicCache()
    logits = torch.cat([feed(model.to(dtype), ids[:, :20], cache, 10), feed(model, ids[:, 20:], cache)], 1)
    close(logits.float(), expected, 0.1)


@pytest.mark.parametrize(("kv_dtype", "entry"), [("fp8", 2 * (8 + 4)), ("int8", 2 * (8 + 4)), ("int4", 2 * (4 + 4))])
def test_the_store_is_packed_and_its_layers_can_be_read(no_grad, kv_dtype, entry):
    model, ids = hf_swa.patch(tiny(), window=32, kv_dtype=kv_dtype, **HYBRID), tokens(1, 320)
    cache = model(ids).past_key_values
    assert cache.nbytes == 4 * (36 + 6) * 2 * 8 * 4 + 8 * (320 + 32) * entry
    assert cache.nbytes == kv_shape(hf_swa.model_spec(model), model.config).allocated(hf_swa.get_pattern(model), 320)
    assert 0 <= allocated_bytes(cache) - cache.nbytes < 1024
    exact, layer = tiny()(ids).past_key_values.layers[0], cache.layers[0]
    close(layer.keys[:, [0, 1, 3]], rounding.rounded(exact.keys[:, [0, 1, 3]], kv_dtype))
    close(layer.values[:, 2, -32:], exact.values[:, 2, -32:])
    with pytest.raises(ValueError, match="another pattern"):
        hf_swa.patch(model, window=32, **HYBRID)(ids, past_key_values=cache)


@pytest.mark.parametrize("size", [1, 4])
def test_attention_unpacks_only_a_block_at_a_time(no_grad, monkeypatch, size):
    monkeypatch.setattr(packed, "_block_slots", lambda *_: 64)
    monkeypatch.setattr("hf_swa.kernels.operators.attend", hf_swa.kernels.operators.attend._init_fn)  # to see within
    model = hf_swa.patch(tiny(num_hidden_layers=1, head_dim=64), window=4, full_layers=[0], kv_dtype="int4")
    cache = model(tokens(1, 2000), logits_to_keep=1).past_key_values
    with Peak() as peak:
        model(tokens(1, size), past_key_values=cache)
    assert 64 * 4 * 64 * 4 < peak.bytes < cache.nbytes


def test_what_cannot_be_rounded_is_refused():
    with pytest.raises(hf_swa.InputError, match="kv_dtype must be 'fp8', 'int8', 'int4' or None, got 'int2'"):
        hf_swa.patch(tiny(), window=4, kv_dtype="int2")
    with pytest.raises(hf_swa.InputError, match="not both"):
        hf_swa.patch(tiny(), hf_swa.Pattern(4), kv_dtype="int4")
    with pytest.raises(hf_swa.UnsupportedError, match="an encoder has no cache"):
        hf_swa.patch(encoder("roberta"), window=4, kv_dtype="int8")
    for model in (tiny("gpt2", n_embd=28), miniature("deepseek_v3")):
        with pytest.raises(hf_swa.UnsupportedError, match="int4 needs keys and values of one even width"):
            hf_swa.patch(model, window=4, full_layers=[0], kv_dtype="int4")
        assert hf_swa.get_pattern(model) is None


def test_a_pattern_of_format_2_opens_and_is_saved_with_a_checkpoint(no_grad, tmp_path):
    """The files in tests/format_2/rounded are never regenerated."""
    tests, ids = Path(__file__).parents[1], torch.arange(16)[None]
    pattern = hf_swa.Pattern.read(tests / "format_2/rounded/pattern.json")
    assert pattern == hf_swa.Pattern(3, 1, {0: [1]}, "int4") != hf_swa.Pattern(3, 1, {0: [1]})
    hf_swa.patch(hf_swa.load(tests / "format_1/checkpoint"), copy.deepcopy(pattern)).save_pretrained(tmp_path)
    expected = json.loads((tests / "format_2/rounded/logits.json").read_text())
    close(hf_swa.load(tmp_path)(ids).logits[0, -1], torch.tensor(expected))
