"""Learned sinks, shared keys, other rotary forms and longrope, on the paths that the sweep does not take."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import hf_swa
from hf_swa.evaluation.reading import Reader

from ..cache.test_cache import feed
from ..reference import Reference
from ..tiny import DEVICE, ROTARY, VOCAB, close, left_padded, tiny, tokens
from .test_compile import LOGITS, compiled_decode
from .test_training import gradients

SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
OPTIONS = {
    "cohere": {},
    "glm4": {"head_dim": 16},
    "gpt_oss": {**SLIDING, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": {
        **SLIDING,
        **{"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2},
        **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB},
    },
}
every_kind = pytest.mark.parametrize("family", OPTIONS)


def build(family):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB, "num_hidden_layers": 4, "initializer_range": 0.2, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **ROTARY, **shared, **copy.deepcopy(OPTIONS[family]), eos_token_id=None)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().to(DEVICE)


@every_kind
def test_gradients_through_a_cache_equal_the_stock_models_under_a_wide_window(family):
    stock, ids, cache = build(family), tokens(1, 14), DynamicCache()
    model = hf_swa.patch(copy.deepcopy(stock), window=99)
    logits = torch.cat([model(part, past_key_values=cache).logits for part in ids.split([5, 9], 1)], 1)
    close(gradients(model, logits.square().mean()), gradients(stock, stock(ids).logits.square().mean()))


@every_kind
@pytest.mark.parametrize("how", ["chunks", "static"])
def test_pins_pruning_and_compiled_steps_equal_a_plain_forward(family, how, no_grad):
    torch.compiler.reset()
    model, (ids, mask) = hf_swa.patch(build(family), window=4, sinks=2, full_heads={0: [1]}), left_padded([60, 33])
    pins = torch.zeros_like(ids).index_fill(1, ids.new_tensor([31]), 1)
    options = {"prefill_chunk_size": 3} if how == "chunks" else compiled_decode("eager")
    out = model.generate(ids, attention_mask=mask, global_attention_mask=pins, max_new_tokens=9, **options, **LOGITS)
    mask, pins = (torch.nn.functional.pad(x, (0, 9), value=value) for x, value in ((mask, 1), (pins, 0)))
    expected = model(out.sequences, attention_mask=mask, global_attention_mask=pins, use_cache=False).logits
    close(torch.stack(out.logits, 1), expected[:, 59:-1])


@every_kind
def test_far_positions_give_the_same_logits(family, no_grad):
    model, ids, positions = hf_swa.patch(build(family), window=4), tokens(1, 20), torch.arange(20, device=DEVICE)[None]
    close(model(ids, position_ids=positions + 10**10).logits, model(ids).logits, 5e-3)


def test_layers_that_use_anothers_keys_store_nothing_and_are_skipped_in_prefill(no_grad):
    model, counts = hf_swa.patch(build("gemma4_text"), window=4, full_layers=[1]), []
    model.model.layers[2].register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1]))
    cache = model.generate(tokens(1, 300), max_new_tokens=1, prefill_chunk_size=8, **LOGITS).past_key_values
    assert [layer.keys is None for layer in cache.layers] == [False, False, True, True]
    assert sum(counts) < 30


def longrope():
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 5.0, 9.0], "partial_rotary_factor": 0.75}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16, **factors}
    return tiny("phi3", rope_parameters=rope, original_max_position_embeddings=16, sliding_window=None)


def longrope_reference(ids):
    """The reference takes the frequencies that the stock model chooses for a text of this length."""
    stock = longrope()
    stock(ids[None])
    reference = Reference(stock, 4, 2, full_heads={1: [0]})
    reference.model.model.rotary_emb.rope_type = "default"
    return reference.logits(ids)


@pytest.mark.parametrize(("prompt", "chunk"), [(13, None), (40, 5)])
def test_longrope_equals_the_reference_on_both_sides_of_its_switch(prompt, chunk, no_grad):
    model, cache = hf_swa.patch(longrope(), window=4, sinks=2, full_heads={1: [0]}), DynamicCache()
    out = model.generate(tokens(1, prompt), past_key_values=cache, max_new_tokens=7, prefill_chunk_size=chunk, **LOGITS)
    expected = [longrope_reference(out.sequences[0, :end])[-1] for end in range(prompt, prompt + 7)]
    close(torch.cat(out.logits), torch.stack(expected), 5e-3)
    assert cache.get_seq_length() == prompt + 6


def test_a_cache_driven_by_hand_stops_at_longropes_switch_and_evaluation_reads_again(no_grad):
    model, ids, cache = hf_swa.patch(longrope(), window=4, sinks=2, full_heads={1: [0]}), tokens(1, 24), DynamicCache()
    close(feed(model, ids[:, :16], cache)[0], longrope_reference(ids[0, :16]), 5e-3)
    with pytest.raises(hf_swa.UnsupportedError, match="longrope"):
        model(ids[:, 16:17], past_key_values=cache)
    reader = Reader(model)
    logits = [reader.read(part.tolist(), 2) for part in ids[0].split(10)]
    close(torch.cat(logits[1:]), longrope_reference(ids[0])[[18, 19, 22, 23]], 5e-3)
