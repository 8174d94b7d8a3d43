"""Pins, beams, gradients and the commands on each kind of model. test_sweep.py covers every architecture."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, DynamicCache

import hf_swa
from eval.miniatures import miniature
from hf_swa.adapt.lora import add_adapter
from hf_swa.models.context import contexts

from ..reference import Reference
from ..stock_reference import reference_logits
from ..tiny import HYBRID, NATIVE, close, left_padded, pair, tiny, tokens

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
every_family = pytest.mark.parametrize(
    "family", ["gemma2", "gemma3_text", "gpt2", "llama", "phi3", "qwen3_next", "smollm3"]
)


@every_family
def test_the_two_references_agree(family, no_grad):
    model, ids, full = tiny(family).cpu(), tokens(23).cpu(), {0: [1], 2: [0, 3]}
    dense = Reference(model, 4, 2, full_heads=full, native=NATIVE.get(family))
    close(dense.logits(ids), reference_logits(model, ids, 4, 2, full))


@every_family
@pytest.mark.parametrize("full", [{}, HYBRID], ids=["windowed", "hybrid"])
def test_forward_and_generate_equal_the_reference(family, full, no_grad):
    (model, reference), (ids, mask) = pair(family, **full), left_padded([41, 9])
    pins = torch.zeros_like(mask)
    pins[0, [7, 8, 30]] = 1
    out = model.generate(
        ids, attention_mask=mask, global_attention_mask=pins, max_new_tokens=8, prefill_chunk_size=5, **LOGITS
    )
    plain = model(ids, attention_mask=mask, global_attention_mask=pins).logits
    for row, (length, pinned) in enumerate([(41, (7, 8, 30)), (9, ())]):
        expected = reference.logits(out.sequences[row, 41 - length :], pins=pinned)
        close(plain[row, -length:], expected[:length], 5e-3)
        close(torch.stack(out.logits, 1)[row], expected[length - 1 : -1], 5e-3)
    beams = {"max_new_tokens": 5, "num_beams": 2}
    assert torch.equal(model.generate(ids[:1], **beams), model.generate(ids[:1], use_cache=False, **beams))


@pytest.mark.parametrize(
    "name", ["cohere2", "deepseek_v3", "gemma2", "gemma3", "gemma4_text", "gpt2", "gpt_oss", "phi3", "qwen3_next"]
)
def test_every_gradient_equals_the_references_and_lora_finds_its_targets(name):
    stock, ids = miniature(name), tokens(19).cpu()
    model = hf_swa.patch(copy.deepcopy(stock), window=4, sinks=2, full_heads={3: [0]})
    model(ids[None]).logits.square().mean().backward()
    reference_logits(stock, ids, 4, 2, {3: [0]}).square().mean().backward()
    for ours, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert (ours.grad - expected.grad).abs().max() <= 2e-3 * expected.grad.abs().max() + 1e-6
    assert any(weight.requires_grad for weight in add_adapter(model, 2, None).parameters())


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_convert_runs(family, saved_model, text_file, tmp_path):
    quick = {"calibration_steps": 2, "steps": 2, "samples": 1, "lengths": [96], "data": text_file}
    results = hf_swa.convert(saved_model(family), out=tmp_path, window=16, full=0.5, **quick)
    assert hf_swa.get_pattern(hf_swa.load(tmp_path)).num_full_heads == 4
    assert results["after"]["perplexity"]["value"] == pytest.approx(results["before"]["perplexity"]["value"], rel=0.1)


@pytest.mark.parametrize(
    ("stated", "scaling", "expected"),
    [
        (32768, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, (131072, 32768)),
        (40960, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, (131072, 32768)),
        (131072, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, (131072, 32768)),
        (32768, {"rope_type": "yarn", "factor": 2.0}, (65536, 32768)),
        (16384, {"rope_type": "linear", "factor": 4.0}, (16384, 4096)),
    ],
)
def test_the_context_counts_yarns_factor_once(stated, scaling, expected):
    config = AutoConfig.for_model("qwen3", max_position_embeddings=stated, rope_parameters=dict(scaling))
    assert contexts(config) == expected


def test_linear_attention_continues_a_cache_and_refuses_what_it_cannot_do(no_grad):
    (model, reference), ids = pair("qwen3_next"), tokens(1, 30)
    cache = model(ids[:, :11]).past_key_values
    close(model(ids[:, 11:], past_key_values=copy.deepcopy(cache)).logits[0], reference.logits(ids[0])[11:])
    for call, message in [
        (lambda: model(ids, position_ids=torch.arange(30, device=ids.device)[None] % 15), "packed"),
        (lambda: model(ids, attention_mask=(ids != ids[0, 9]).long()), "padding within"),
        (lambda: model.generate(ids, max_new_tokens=3, prompt_lookup_num_tokens=2), "assisted"),
        (lambda: cache.crop(-1), "cannot go back"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("wrap", ["no", "before", "after"])
def test_phi3_keeps_its_cache_past_its_original_length(wrap, no_grad):
    model, ids, cache = tiny("phi3", original_max_position_embeddings=16), tokens(1, 14), DynamicCache()
    expected = Reference(model, 4, 4, native=NATIVE["phi3"]).greedy(ids[0], 9)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"])
    model = hf_swa.patch(get_peft_model(model, lora) if wrap == "before" else model, window=4)
    model = get_peft_model(model, lora) if wrap == "after" else model
    assert torch.equal(model.generate(input_ids=ids, past_key_values=cache, max_new_tokens=9)[0], expected)
    assert cache.get_seq_length() == 22
