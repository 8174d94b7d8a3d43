"""Saving and loading."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import hf_swa

from ..tiny import DEVICE, HYBRID, close, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
FAMILIES = "gemma3_text", "gpt2", "llama", "qwen3_moe"


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], input="", capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_checkpoint_reloads_as_the_patched_model(family, tmp_path):
    (model, reference), ids = pair(family, **HYBRID), tokens(1, 30)
    (tmp_path / "notes.txt").write_text("mine")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    for load in (hf_swa.load, AutoModelForCausalLM.from_pretrained):
        loaded = load(tmp_path, attn_implementation="eager").to(DEVICE)
        assert (type(loaded), loaded.config.model_type) == (type(model), family)
        assert hf_swa.get_pattern(loaded) == hf_swa.get_pattern(model)
        close(loaded(ids).logits[0], reference.logits(ids[0]))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_other_heads_and_from_config(tmp_path):
    model, ids = pair()[0].cpu(), tokens(1, 30).cpu()
    model.save_pretrained(tmp_path / "lm")
    base = AutoModel.from_pretrained(tmp_path / "lm")
    base.save_pretrained(tmp_path / "base")
    close(hf_swa.load(tmp_path / "base")(ids).last_hidden_state, model.model(ids).last_hidden_state)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path / "lm", num_labels=3)
    close(classifier(ids).logits, classifier.score(base(ids).last_hidden_state[:, -1]))
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "lm"))
    assert hf_swa.get_pattern(fresh) == hf_swa.Pattern(4, 2)


NEW_PROCESS = """
import json, sys, torch, transformers
from pathlib import Path
errors = []
for folder in Path(sys.argv[1]).iterdir():
    own = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    for cls in (transformers.AutoModelForCausalLM, own):
        for options in ({}, {"attn_implementation": "sdpa"}):
            try:
                errors.append(str(type(cls.from_pretrained(folder, **options))))
            except Exception as error:
                errors.append(str(error).replace(str(folder), ""))
import hf_swa
model = transformers.AutoModelForCausalLM.from_pretrained(Path(sys.argv[1], "qwen3_moe"))
print("\\n", json.dumps([errors, model(torch.arange(40)[None]).logits.tolist()]))
"""


def test_a_new_process_fails_without_the_plugin_and_agrees_with_it(tmp_path):
    for family in FAMILIES:
        pair(family)[0].save_pretrained(tmp_path / family)
    errors, logits = json.loads(python(NEW_PROCESS, tmp_path).splitlines()[-1])
    assert len(errors) == 4 * len(FAMILIES)
    assert all("trust_remote_code=True" in error or "import hf_swa" in error for error in errors)
    close(torch.tensor(logits), pair("qwen3_moe")[0].cpu()(torch.arange(40)[None]).logits)


def test_import_and_patch_load_no_heavy_library():
    code = (
        "import sys, hf_swa, transformers as t;"
        "hf_swa.patch(t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_embd=12)), window=8);"
        "print(sorted({'peft', 'datasets', 'lm_eval', 'matplotlib'} & set(sys.modules)))"
    )
    assert python(code).strip() == "[]"


def test_after_unpatch_a_save_is_stock(tmp_path):
    pair()[0].save_pretrained(tmp_path / "patched")
    hf_swa.unpatch(hf_swa.load(tmp_path / "patched")).save_pretrained(tmp_path / "again")
    tiny().save_pretrained(tmp_path / "stock")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    with pytest.raises(ValueError, match="no hf_swa pattern"):
        hf_swa.load(tmp_path / "again")


def test_a_newer_format_is_refused(tmp_path):
    pair()[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["hf_swa"]["format_version"] == 1
    config["hf_swa"]["format_version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version 2"):
        hf_swa.load(tmp_path)


@pytest.mark.parametrize("patch_first", [True, False])
def test_an_adapter_saved_alone_keeps_its_pattern(patch_first, tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tokens(1, 30).cpu()
    model = get_peft_model(hf_swa.patch(model, window=9) if patch_first else model, LoraConfig(init_lora_weights=False))
    if not patch_first:
        hf_swa.patch(model, window=9)
    model.save_pretrained(tmp_path / "adapter")
    close(hf_swa.load(tmp_path / "adapter")(ids).logits, model(ids).logits)
    with pytest.raises((KeyError, ValueError), match="hf_swa.load"):
        PeftModel.from_pretrained(tiny(), tmp_path / "adapter")
    model.state_dict()
    hf_swa.unpatch(model).save_pretrained(tmp_path / "stock")
    close(PeftModel.from_pretrained(tiny().cpu(), tmp_path / "stock")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("kind", ["prompt tuning", "given weights"])
def test_other_ways_to_save_an_adapter_keep_the_current_pattern_and_spare_other_models(kind, tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    config = (
        LoraConfig() if kind == "given weights" else PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    patched, other = (AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2))
    model, other = get_peft_model(hf_swa.patch(patched, window=5), config), get_peft_model(other, config)
    options = {"state_dict": dict(model.named_parameters())} if kind == "given weights" else {}
    model.train()(tokens(1, 9).cpu())
    for window in (5, 7):
        for _ in range(2):
            model.save_pretrained(tmp_path / "adapter", **options)
            assert hf_swa.get_pattern(hf_swa.load(tmp_path / "adapter")).window == window
        hf_swa.patch(model, window=7)
    other.save_pretrained(tmp_path / "other")
    assert "hf_swa" not in json.loads((tmp_path / "other/adapter_config.json").read_text())


def test_a_model_whose_base_alone_is_patched_computes_the_pattern_and_is_not_saved_without_it(tmp_path):
    model, ids = tiny(), tokens(1, 20)
    before = model.generate(ids, max_new_tokens=3)
    assert hf_swa.patch(model.model, window=4, sinks=2) is model.model
    close(model(ids).logits[0], pair()[1].logits(ids[0]))
    with pytest.raises(hf_swa.InputError, match="patch on the whole model"):
        model.save_pretrained(tmp_path)
    hf_swa.patch(model, window=9).save_pretrained(tmp_path)
    assert hf_swa.get_pattern(hf_swa.load(tmp_path)).window == 9
    assert torch.equal(hf_swa.unpatch(model).generate(ids, max_new_tokens=3), before)


def test_files_of_format_1_open_as_they_were_saved(monkeypatch):
    """The files in tests/format_1 are never regenerated."""
    monkeypatch.chdir(Path(__file__).parents[1] / "format_1")
    expected, ids = json.loads(Path("logits.json").read_text()), torch.arange(16)[None]
    for name in ("checkpoint", "adapter"):
        model = hf_swa.load(name)
        assert hf_swa.get_pattern(model) == hf_swa.Pattern.read("pattern.json") == hf_swa.Pattern(3, 1, {0: [1]})
        close(model(ids).logits[0, -1], torch.tensor(expected[name]))
    chosen = hf_swa.calibrate(model, None, window=3, sinks=1, full=0.5, scores="scores.json")
    assert chosen == hf_swa.get_pattern(model)


def test_an_adapter_on_a_patched_checkpoint_saves_and_loads(tmp_path):
    pair()[0].save_pretrained(tmp_path / "base")
    model, ids = (
        get_peft_model(hf_swa.load(tmp_path / "base"), LoraConfig(init_lora_weights=False)),
        tokens(1, 20).cpu(),
    )
    model.save_pretrained(tmp_path / "adapter")
    loaded = hf_swa.load(tmp_path / "adapter", is_trainable=True)
    close(loaded(ids).logits, model(ids).logits)
    assert any(weight.requires_grad for weight in loaded.parameters())


def test_vllm_without_the_plugin_cannot_take_over_the_attention():
    with pytest.raises(hf_swa.UnsupportedError, match="VLLM_PLUGINS"):
        pair()[0].config._attn_implementation = "vllm"
