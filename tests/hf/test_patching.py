"""`patch`, `unpatch` and `Pattern`."""

import copy
import dataclasses
import inspect
import pickle

import pytest
import torch
from accelerate import cpu_offload
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import hf_swa
from hf_swa import Pattern

from ..reference import Reference
from ..tiny import DEVICE, HYBRID, close, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@given(st.integers(1, 10**9), st.integers(0, 99), st.dictionaries(st.integers(0, 99), st.lists(st.integers(0, 63))))
def test_a_pattern_survives_json_and_pickle(window, sinks, heads):
    pattern = Pattern(window, sinks, heads)
    assert {Pattern.from_json(pattern.to_json()), pickle.loads(pickle.dumps(pattern))} == {pattern}


def test_a_pattern_is_frozen_and_folds_layers_in():
    pattern = hf_swa.get_pattern(hf_swa.patch(tiny(), window=8, full_layers=[1], full_heads={2: [3, 0], 0: []}))
    assert (pattern.window, pattern.sinks, pattern.full_heads) == (8, 4, {1: (0, 1, 2, 3), 2: (0, 3)})
    with pytest.raises(dataclasses.FrozenInstanceError):
        pattern.window = 9
    with pytest.raises(TypeError):
        pattern.full_heads[0] = (1,)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "upgrade"), ({"stride": 2}, "stride"), ({"window": "8"}, "window")]
)
def test_a_stored_pattern_that_we_would_misread_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Pattern.from_dict(Pattern(8).to_dict() | change)


def test_patching_again_replaces_the_pattern_and_unpatch_restores_everything():
    model, ids = tiny(), tokens(1, 30)
    model.set_attn_implementation("eager")
    before, config, attributes = (
        model(ids).logits,
        model.config.to_json_string(),
        [set(vars(m)) for m in model.modules()],
    )
    signature, reference = inspect.signature(model.forward), Reference(model, 6, 1)
    hf_swa.patch(model, window=3, **HYBRID)
    assert hf_swa.patch(model, Pattern(6, 1)) is model
    close(model(ids).logits[0], reference.logits(ids[0]))
    assert set(inspect.signature(model.forward).parameters) == {*signature.parameters, "global_attention_mask"}
    assert hf_swa.unpatch(hf_swa.unpatch(model)) is model
    assert torch.equal(model(ids).logits, before)
    assert (model.config.to_json_string(), model.config._attn_implementation) == (config, "eager")
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert hf_swa.get_pattern(model) is None


def test_a_model_that_shares_the_config_is_untouched():
    first, ids = tiny(), tokens(1, 30)
    second = LlamaForCausalLM(first.config).to(DEVICE)
    before, config = second(ids).logits, second.config.to_dict()
    hf_swa.patch(first, window=4)
    assert torch.equal(second(ids).logits, before)
    assert second.config.to_dict() == config


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    (model, reference), ids = pair(**HYBRID), tokens(1, 20)
    twin = clone(model)
    hf_swa.unpatch(model).model.embed_tokens.weight.zero_()
    assert torch.equal(twin.generate(ids, max_new_tokens=5)[0], reference.greedy(ids[0], 5))


@pytest.mark.parametrize("patch_first", [True, False])
def test_with_offloaded_weights(patch_first):
    model, ids = tiny(), tokens(1, 20)
    expected, before = Reference(model, 4, 4).greedy(ids[0], 5), model(ids).logits
    steps = [lambda: hf_swa.patch(model, window=4), lambda: cpu_offload(model, torch.device(DEVICE))]
    for step in steps if patch_first else steps[::-1]:
        step()
    assert torch.equal(model.generate(ids, max_new_tokens=5, prefill_chunk_size=3)[0], expected)
    close(hf_swa.unpatch(model)(ids).logits, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window": 0}, "window must be"),
        ({"window": 4.5}, "window must be"),
        ({"window": True}, "window must be"),
        ({}, "needs a window"),
        ({"window": 4, "sinks": -1}, "sinks must be"),
        ({"window": 4, "full_layers": [3]}, "layer 3 is out of range"),
        ({"window": 4, "full_layers": [-1]}, "full_layers"),
        ({"window": 4, "full_layers": 1}, "list of indices"),
        ({"window": 4, "full_heads": {0: [4]}, "full_layers": [0]}, "KV heads 0 to 3"),
        ({"window": 4, "full_heads": [0]}, "must map layers"),
        ({"pattern": Pattern(4, 4, {9: [0]})}, "layer 9"),
        ({"pattern": Pattern(4), "sinks": 2}, "not both"),
        ({"pattern": 4}, "window="),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(arguments, message):
    ids = tokens(1, 20)
    for model in (tiny(), pair()[0]):
        before = model(ids).logits
        with pytest.raises(ValueError, match=message):
            hf_swa.patch(model, **arguments)
        assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("opt", {}, "a head that does not call its base"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(family, options, name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=1, **options))
    with pytest.raises(hf_swa.UnsupportedError, match=name):
        hf_swa.patch(model, window=4)


def test_calls_that_we_do_not_compute_are_refused_by_name():
    model, ids = pair()[0], tokens(1, 6)
    for call, name in [
        (lambda: model(ids, attention_mask=torch.ones(1, 1, 6, 6)), "4-D"),
        (lambda: model(ids, output_attentions=True), "output_attentions"),
        (lambda: model(ids, is_causal=False), "is_causal"),
        (lambda: model.generate_batch([[2, 3]]), "generate_batch"),
        (lambda: model.set_attn_implementation("sdpa"), "unpatch"),
        (lambda: LlamaForCausalLM(model.config)(ids.cpu()), "hf_swa.load"),
    ]:
        with pytest.raises(hf_swa.UnsupportedError, match=name):
            call()


def test_a_layer_that_would_ignore_the_patch_is_an_error():
    class OwnAttention(torch.nn.Module):
        layer_idx = 1

        def forward(self, hidden_states, **_):
            return hidden_states, None

    for model, call in ((tiny(), lambda m: hf_swa.patch(m, window=4)), (pair()[0], lambda m: m(tokens(1, 6)))):
        model.model.layers[1].self_attn = OwnAttention()
        with pytest.raises(hf_swa.UnsupportedError, match="layers"):
            call(model)


def test_a_window_beyond_the_context_works_and_says_so():
    model, ids = tiny("gpt2", max_position_embeddings=1024), tokens(1, 50)
    before = model(ids).logits
    with pytest.warns(UserWarning, match="4096 tokens exceeds the model's context of 1024"):
        hf_swa.patch(model, window=4096)
    close(model(ids).logits, before)


def test_a_window_that_no_layer_takes_says_so():
    with pytest.warns(UserWarning, match="every layer already has a window"):
        hf_swa.patch(tiny("mistral", sliding_window=8), window=8)
