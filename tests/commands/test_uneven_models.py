"""The commands on models whose layers differ or share keys, that have learned sinks, or that also read images."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoConfig

import hf_swa
from eval.miniatures import miniature
from hf_swa.adapt import activations
from hf_swa.adapt.lora import add_adapter
from hf_swa.evaluation.reading import Reader
from hf_swa.models.parts import auto_class
from hf_swa.planning.footprint import Footprint, kv_shape
from hf_swa.planning.pieces import MODES
from hf_swa.spec.budget import Budget, Scores
from hf_swa.spec.sizes import KVShape

from ..planning.test_memory import step
from ..tiny import close, tiny_tokenizer, tokens
from .test_commands import QUICK, run, without_pictures  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_pictures")
TOKENIZER = tiny_tokenizer(chat=True)
TEXT = {
    **{"vocab_size": len(TOKENIZER), "max_position_embeddings": 512, "initializer_range": 0.1, "sliding_window": 8},
    **{"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gpt_oss": TEXT | {"num_local_experts": 2, "num_experts_per_tok": 1, "rope_parameters": {"rope_type": "default"}},
    # Layers 2 and 3 use the keys of 0 and 1, and the full layers have wider heads.
    "gemma4_text": TEXT
    | {"num_hidden_layers": 4, "layer_types": TEXT["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(TOKENIZER)},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}


def build(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
    return auto_class(config).from_config(config).eval()


def save(family, folder):
    build(family).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_convert(family, text_file, tmp_path, capsys):
    source, out, ids = save(family, tmp_path / "source"), tmp_path / "out", tokens(1, 96).cpu()
    assert run("convert", source, out=out, data=text_file, **QUICK | {"lengths": [96], "steps": 2}) == 0
    assert "1 of 4 KV heads" in capsys.readouterr().out
    model, facts = hf_swa.load(out), hf_swa.inspect(out, length=96)
    assert list(hf_swa.get_pattern(model).full_heads) == [1]
    close(hf_swa.load(out / "adapter")(ids).logits, (output := model(ids)).logits, 1e-4)
    assert output.past_key_values.nbytes == facts["after"]["allocated_kv_bytes"]
    wide = 16 if family == "gemma4_text" else 8
    assert [facts[side]["kv_bytes"] for side in ("before", "after")] == [
        2 * 4 * (2 * 8 * 8 + wide * tokens_of_both_heads) for tokens_of_both_heads in (96 + 96, 96 + 20)
    ]


def test_a_model_that_reads_images_is_converted_and_published_whole(text_file, tmp_path, hub):
    source, out, ids = save("gemma3", tmp_path / "source"), tmp_path / "out", tokens(1, 40).cpu()
    (source / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    config = json.loads((source / "config.json").read_text())
    config["text_config"]["note"] = config["vision_config"]["note"] = "private"
    (source / "config.json").write_text(json.dumps(config))
    hf_swa.convert(source, out=out, data=text_file, lora_targets="q_proj", **QUICK | {"lengths": [96], "steps": 2})
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    changed = [name for name in before if not before[name].equal(after[name])]
    assert before.keys() == after.keys() and any("vision" in name for name in after)
    assert len(changed) == 2 and all("language_model" in name and "q_proj" in name for name in changed)
    close(hf_swa.load(out / "adapter")(ids).logits, expected := hf_swa.load(out)(ids).logits, 1e-4)
    hf_swa.publish(out, "me/whole")
    sent = hub.repos["me/whole"].files
    assert sent["preprocessor_config.json"] == (source / "preprocessor_config.json").read_bytes()
    assert b"private" in (out / "config.json").read_bytes() and b"private" not in sent["config.json"]
    close(hf_swa.load("me/whole")(ids).logits, expected)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_mode_gives_the_same_gradients_and_the_weights_are_counted(family, monkeypatch):
    monkeypatch.setattr(activations, "MLP_TOKENS", 16)
    model, found = build(family), []
    assert Footprint(model.config, torch.float32).weights == sum(weight.nbytes for weight in model.parameters())
    add_adapter(hf_swa.patch(model, window=12), 4, None)
    for mode in MODES:
        with activations.activations(model, mode):
            step(model, 50)
        found.append([weight.grad for weight in model.parameters() if weight.requires_grad])
        model.zero_grad()
    assert all(gradient is not None for gradient in found[0]) and any(gradient.any() for gradient in found[0])
    close(found[1:], found[:1] * 2, 1e-5)


def test_a_layer_that_shares_keys_costs_nothing_and_is_not_chosen():
    model = build("gemma4_text")
    kv = kv_shape(hf_swa.model_spec(model), model.config)
    assert kv.heads == [2, 2, 0, 0]
    assert Budget(kv, hf_swa.Pattern(4), "layer", 1, None, None).choose(None).full_heads == {0: (0, 1), 1: (0, 1)}


def test_the_bytes_of_a_model_that_caches_latents_are_those_of_its_real_caches(tmp_path, no_grad):
    (model := miniature("deepseek_v3")).config.save_pretrained(tmp_path)
    facts, ids = hf_swa.inspect(tmp_path, window=8, full_layers=[1], length=60), tokens(1, 60).cpu()
    (reader := Reader(model)).read(ids[0].tolist(), 0)
    assert facts["before"]["kv_bytes"] == sum(entry.nbytes for entry in reader.stock_entries())
    cache = hf_swa.patch(model, window=8, full_layers=[1])(ids).past_key_values
    assert facts["after"]["allocated_kv_bytes"] == cache.nbytes


def test_a_conversion_that_would_grow_a_latent_cache_is_refused(tmp_path):
    model, tokenizer = miniature("deepseek_v3"), tiny_tokenizer()
    if not hf_swa.model_spec(model).layers[0].latent_width:
        pytest.skip("this Transformers release caches whole keys and values")
    model.config.vocab_size = len(tokenizer)
    for part in (model.config, tokenizer):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(hf_swa.InputError, match="latent attention.*would grow its cache"):
        hf_swa.convert(tmp_path / "model", out=tmp_path / "out", window=8, full=0.75)


layers = st.builds(hf_swa.LayerSpec, st.sampled_from([None, 4, 60]), st.just(4), *[st.integers(1, 4)] * 3)


@given(st.lists(layers, min_size=1, max_size=4), st.sampled_from(["head", "layer"]), st.integers(0, 9000), st.randoms())
def test_a_budget_holds_and_is_used_up_whatever_the_layers(layers, unit, spare, rng):
    kv, start = KVShape(layers, 2), hf_swa.Pattern(8, 2)
    limit = kv.allocated(start, 200) + spare
    budget = Budget(kv, start, unit, None, f"{limit}B", 200)
    full = dict(budget.choose(Scores(unit, [[rng.random() for _ in range(4)] for _ in layers])).full_heads)
    assert kv.allocated(hf_swa.Pattern(8, 2, full), 200) <= limit
    for layer, heads in budget.choices:
        more = full | {layer: {*full.get(layer, ()), *heads}}
        assert heads[0] in full.get(layer, ()) or kv.allocated(hf_swa.Pattern(8, 2, more), 200) > limit


def test_export_takes_any_architecture_whose_config_can_say_the_pattern(tmp_path):
    for family in ("gpt_oss", "gemma4_text"):
        assert run("patch", save(family, tmp_path / family), out=tmp_path / family / "a", window=8, sinks=0) == 0
    assert hf_swa.export(tmp_path / "gpt_oss/a", out=tmp_path / "b")["largest_difference"] < 1e-4
    assert AutoConfig.from_pretrained(tmp_path / "b").layer_types == ["sliding_attention"] * 2
    with pytest.raises(hf_swa.UnsupportedError, match="no stock architecture"):  # its heads' width follows the window
        hf_swa.export(tmp_path / "gemma4_text/a", out=tmp_path / "c")
