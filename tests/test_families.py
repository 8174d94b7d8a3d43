"""The conformance suite: what every causal family must do, and that all other architectures are refused."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    DynamicCache,
    Gemma3ForCausalLM,
    PreTrainedTokenizerBase,
)

import hf_swa
from eval import architectures, pages
from hf_swa.adapt.lora import add_adapter
from hf_swa.models.families import FAMILIES, contexts, logits_of

from .models import ENCODERS, FIXTURES, HYBRID, NATIVE, close, left_padded, pair, stock, tiny, tiny_tokenizer, tokens
from .reference import Reference

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
every_family = pytest.mark.parametrize("family", FIXTURES)


def test_every_family_has_a_fixture():
    assert {*FIXTURES, *ENCODERS} == set(FAMILIES)


@every_family
def test_under_a_wide_window_the_reference_and_the_patch_equal_the_stock_model(family, no_grad):
    model, ids = copy.deepcopy(stock(family)), tokens(1, 23)
    model.set_attn_implementation("eager")
    expected = model(ids).logits[0]
    close(logits_of(model)(model.base_model(ids)[0][0]), expected)
    close(Reference(model, 99, 2, native=NATIVE.get(family)).logits(ids[0]), expected)
    close(hf_swa.patch(model, window=99)(ids).logits[0], expected)
    assert torch.equal(hf_swa.unpatch(model)(ids).logits[0], expected)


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


@every_family
def test_gradients_equal_the_references_and_lora_finds_its_targets(family):
    (model, reference), ids = pair(family, config={"initializer_range": 0.2}, **HYBRID), tokens(1, 19)
    losses = model(ids).logits.square().mean(), reference.logits(ids[0]).square().mean()
    embeddings = (each.get_input_embeddings().weight for each in (model, reference.model))
    ours, expected = map(lambda loss, weight: torch.autograd.grad(loss, weight)[0], losses, embeddings)  # noqa: C417
    close(ours / expected.abs().max(), expected / expected.abs().max())
    assert any(weight.requires_grad for weight in add_adapter(model, 2, None).parameters())


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_convert_runs(family, saved_model, text_file, tmp_path):
    quick = {"calibration_steps": 2, "steps": 2, "samples": 1, "lengths": [96], "data": text_file}
    results = hf_swa.convert(saved_model(family), out=tmp_path, window=16, full=0.5, **quick)
    assert hf_swa.get_pattern(hf_swa.load(tmp_path)).num_full_heads == 4
    assert results["after"]["perplexity"]["value"] == pytest.approx(results["before"]["perplexity"]["value"], rel=0.1)


def save_qwen_3_5(folder):
    from transformers import Qwen3_5ForConditionalGeneration

    tokenizer = tiny_tokenizer()
    text = tiny("qwen3_5_text", vocab_size=len(tokenizer)).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    whole = Qwen3_5ForConditionalGeneration(AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision))
    whole.save_pretrained(folder)
    tokenizer._set_processor_class("Qwen3VLProcessor")
    tokenizer.save_pretrained(folder)
    return whole


def test_the_text_model_of_a_checkpoint_that_also_reads_images_says_what_it_lacks(hub, tmp_path, no_grad):
    whole, ids = save_qwen_3_5(tmp_path / "whole"), tokens(1, 20).cpu()
    with pytest.raises(hf_swa.UnsupportedError, match="text model alone with AutoModelForCausalLM"):
        hf_swa.patch(whole, window=4)
    with pytest.warns(UserWarning, match="lacks its vision tower"):
        hf_swa.train(tmp_path / "whole", out=tmp_path / "out", window=4, steps=0)
    reference = Reference(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), 4, 4)
    assert isinstance(AutoProcessor.from_pretrained(tmp_path / "out"), PreTrainedTokenizerBase)
    hf_swa.load(tmp_path / "out").save_pretrained(tmp_path / "again")
    hf_swa.publish(tmp_path / "again", "me/text")
    close(hf_swa.load("me/text")(ids).logits[0], reference.logits(ids[0]))
    assert b"lacks the base model's vision tower" in hub.repos["me/text"].files["README.md"]


def test_the_quantization_of_a_whole_checkpoint_counts_for_its_text_model(tmp_path):
    config = save_qwen_3_5(tmp_path / "whole").config
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path / "whole")
    with pytest.raises(hf_swa.InputError, match="quantized weights"):
        hf_swa.train(tmp_path / "whole", out=tmp_path / "out", window=4, steps=1)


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


def test_every_other_architecture_is_refused_by_name_and_the_docs_say_which_are_not():
    loaded_as_another = {"gpt-sw3", "qwen3_5", "qwen3_5_moe"}
    others = set(architectures.causal_types()) - set(FAMILIES) - loaded_as_another
    assert len(others) > 100
    assert [name for name in others if name not in (architectures.refusal(name, build=False) or "")] == []
    supported = next(line for line in (pages.DOCS / "models.md").read_text().splitlines() if "**Supported**" in line)
    assert set(supported.split("`")[1::2]) == {*FAMILIES, *loaded_as_another}


@pytest.mark.parametrize("wrap", ["no", "before", "after"])
def test_phi3_keeps_its_cache_past_its_original_length(wrap, no_grad):
    model, ids, cache = tiny("phi3", original_max_position_embeddings=16), tokens(1, 14), DynamicCache()
    expected = Reference(model, 4, 4, native=NATIVE["phi3"]).greedy(ids[0], 9)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"])
    model = hf_swa.patch(get_peft_model(model, lora) if wrap == "before" else model, window=4)
    model = get_peft_model(model, lora) if wrap == "after" else model
    assert torch.equal(model.generate(input_ids=ids, past_key_values=cache, max_new_tokens=9)[0], expected)
    assert cache.get_seq_length() == 22


def test_the_advice_for_a_gemma_3_that_reads_images_loads_saves_and_reloads_its_weights(tmp_path, no_grad):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=stock("gemma3_text").config.to_dict(), vision_config=vision)
    whole, ids = AutoModelForCausalLM.from_config(config).eval(), tokens(1, 9).cpu()
    whole.save_pretrained(name := tmp_path / "whole")
    with pytest.raises(hf_swa.UnsupportedError) as refusal:
        hf_swa.patch(whole, window=20)
    text = eval(str(refusal.value).split(" with ")[1], {"Gemma3ForCausalLM": Gemma3ForCausalLM, "name": name})
    close(hf_swa.patch(text, window=20)(ids).logits, whole(ids).logits)
    text.save_pretrained(tmp_path / "text")
    assert all(key.startswith(("model.", "lm_head.")) for key in load_file(tmp_path / "text/model.safetensors"))
    Gemma3ForCausalLM.save_pretrained(text, tmp_path / "long names")  # as stock Transformers names them
    assert all(key.startswith("language_model.") for key in load_file(tmp_path / "long names/model.safetensors"))
    for folder in ("text", "long names"):
        close(hf_swa.load(tmp_path / folder)(ids).logits, whole(ids).logits)
    adapted = get_peft_model(text, LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    close(hf_swa.load(tmp_path / "adapter")(ids).logits, adapted(ids).logits)
