"""Models that also read images: the text decoder is patched, and the rest is kept."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Gemma3ForCausalLM

import hf_swa
from eval.miniatures import miniature

from ..stock_reference import reference_logits
from ..tiny import close, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(1, 20).cpu()
wrappers = pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5", "qwen2_5_vl"])


def gemma_3():
    model = miniature("gemma3", mm_tokens_per_image=4, image_token_index=127)
    ids = torch.cat([IDS[:, :3], torch.full((1, 4), 127), IDS[:, 3:]], 1)
    size = model.config.vision_config.image_size
    return model, {
        "input_ids": ids,
        "token_type_ids": (ids == 127).long(),
        "pixel_values": torch.ones(1, 3, size, size),
    }


def test_images_are_refused_by_name_and_read_again_after_a_reload_and_unpatch(tmp_path):
    model, inputs = gemma_3()
    expected = model(**inputs).logits
    hf_swa.patch(model, window=4).save_pretrained(tmp_path)
    merged = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    for call in (
        lambda: model(**inputs),
        lambda: model.generate(**inputs, max_new_tokens=2),
        lambda: model(**merged, token_type_ids=inputs["token_type_ids"]),
    ):
        with pytest.raises(hf_swa.UnsupportedError, match="images"):
            call()
    close(hf_swa.unpatch(hf_swa.load(tmp_path))(**inputs).logits, expected)


def test_no_part_is_saved_without_the_pattern(tmp_path):
    whole, part = hf_swa.patch(miniature("gemma3"), window=4), miniature("gemma3")
    hf_swa.patch(part.model.language_model, window=4)
    for model in (whole.model.language_model, part):
        with pytest.raises(hf_swa.InputError, match="the whole model"):
            model.save_pretrained(tmp_path)


def test_the_positions_of_an_image_are_refused():
    positions = torch.arange(20).repeat(3, 1, 1)
    positions[1, :, 5:9] = 5
    with pytest.raises(hf_swa.UnsupportedError, match="position_ids of images"):
        hf_swa.patch(miniature("qwen2_5_vl"), window=4)(IDS, position_ids=positions)


@wrappers
def test_a_text_as_the_processor_gives_it_and_two_turns(name):
    stock = miniature(name)
    model = pickle.loads(pickle.dumps(hf_swa.patch(copy.deepcopy(stock), window=4, sinks=2)))
    types = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    ids, cache = IDS[:, :0], None
    for turn in (IDS[:, :11], IDS[:, 11:]):
        ids = torch.cat([ids, turn], 1)
        out = model.generate(ids, attention_mask=ids * 0 + 1, past_key_values=cache, **{types: ids * 0}, **options)
        ids, cache = out.sequences, out.past_key_values
        close(torch.cat(out.logits), reference_logits(stock, ids[0], 4, 2)[-4:-1])


@wrappers
def test_the_auto_classes_build_what_they_build_for_the_stock_checkpoint(name, tmp_path):
    model = miniature(name)
    model.save_pretrained(tmp_path / "stock")
    expected = reference_logits(model, IDS[0], 4, 2)
    hf_swa.patch(model, window=4, sinks=2).save_pretrained(tmp_path / "patched")
    for auto in [AutoModelForImageTextToText] + [AutoModelForCausalLM] * (name != "qwen2_5_vl"):
        loaded = auto.from_pretrained(tmp_path / "patched", attn_implementation="eager")
        assert type(loaded) is type(auto.from_pretrained(tmp_path / "stock"))
        close(loaded(IDS).logits[0], expected)
        with pytest.raises(Exception, match="import hf_swa"):
            type(loaded).from_pretrained(tmp_path / "patched")


@wrappers
def test_an_adapter_leaves_the_towers_alone_and_is_saved_with_its_pattern(name, tmp_path):
    miniature(name).save_pretrained(tmp_path / "base")
    model = hf_swa.patch(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), window=4)
    targets = list(hf_swa.model_spec(model).lora_targets)
    model = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    assert {"language_model" in name for name, weight in model.named_parameters() if weight.requires_grad} == {True}
    model.save_pretrained(tmp_path / "adapter")
    close(hf_swa.load(tmp_path / "adapter")(IDS).logits, model(IDS).logits)


def test_the_text_model_of_a_gemma_3_loads_under_either_names_and_with_an_adapter(tmp_path):
    whole = miniature("gemma3")
    whole.save_pretrained(tmp_path / "whole")
    expected = reference_logits(whole, IDS[0], 4, 4)
    text = Gemma3ForCausalLM.from_pretrained(tmp_path / "whole", key_mapping={"^language_model.": ""})
    hf_swa.patch(text, window=4).save_pretrained(tmp_path / "text")
    assert all(key.startswith(("model.", "lm_head.")) for key in load_file(tmp_path / "text/model.safetensors"))
    Gemma3ForCausalLM.save_pretrained(text, tmp_path / "long names")  # as stock Transformers names them
    assert all(key.startswith("language_model.") for key in load_file(tmp_path / "long names/model.safetensors"))
    for folder in ("text", "long names"):
        close(hf_swa.load(tmp_path / folder)(IDS).logits[0], expected)
    adapted = get_peft_model(text, LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    close(hf_swa.load(tmp_path / "adapter")(IDS).logits, adapted(IDS).logits)
