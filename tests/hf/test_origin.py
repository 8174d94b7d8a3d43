"""An adapter loads on the weights that it was made for, or not at all."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_swa

from ..hub_stand_in import put
from ..tiny import close, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(1, 20).cpu()


def adapt(name, lora=None, **options):
    base = hf_swa.patch(AutoModelForCausalLM.from_pretrained(name, **options), window=5)
    return get_peft_model(base, LoraConfig(**{"init_lora_weights": False} | (lora or {})))


def change(folder, name, index):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {name: weights[name].index_fill(0, torch.tensor(index), 1)}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def revision(folder):
    return json.loads((folder / "adapter_config.json").read_text())["revision"]


@pytest.fixture
def commits(hub, tmp_path):
    """Three commits. The first is in the usual cache, and each later one differs in one projection."""
    tiny().save_pretrained(folder := tmp_path / "base")
    made = [put(hub, "them/base", folder)]
    AutoModelForCausalLM.from_pretrained("them/base")
    for layer in (1, 2):
        change(folder, f"model.layers.{layer}.self_attn.v_proj.weight", [0])
        made.append(put(hub, "them/base", folder))
    return made


@pytest.mark.parametrize(("which", "has_ranges"), [(0, True), (1, True), (2, False)])
def test_the_commit_is_found_whatever_cache_it_came_from(which, has_ranges, commits, hub, tmp_path):
    hub.has_ranges = has_ranges
    options = {"cache_dir": tmp_path / "mine", "revision": commits[which], "dtype": torch.bfloat16}
    model = adapt("them/base", **options)
    model.save_pretrained(tmp_path / "adapter")
    assert revision(tmp_path / "adapter") == commits[which]
    close(hf_swa.load(tmp_path / "adapter", dtype=torch.bfloat16)(IDS).logits, model(IDS).logits)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert hf_swa.load(tmp_path / "merged").config.hf_swa_base == {"name": "them/base", "revision": commits[which]}


def test_of_commits_with_the_same_weights_the_config_decides(hub, tmp_path):
    for theta in (1e4, 5e5):
        tiny(rope_theta=theta).save_pretrained(tmp_path / "base")
        commit = put(hub, "them/base", tmp_path / "base")
        model = adapt("them/base", cache_dir=tmp_path / "mine" if theta == 5e5 else None)
    model.save_pretrained(tmp_path / "adapter")
    assert revision(tmp_path / "adapter") == commit


def test_an_adapter_saved_without_the_hub_finds_its_commit_when_loaded(commits, tmp_path, monkeypatch):
    model = adapt("them/base", cache_dir=tmp_path / "mine", revision=commits[1])
    with monkeypatch.context() as patched:
        patched.setattr(constants, "HF_HUB_OFFLINE", True)
        model.save_pretrained(tmp_path / "adapter")
        assert revision(tmp_path / "adapter") in (None, commits[1])
        close(hf_swa.load(tmp_path / "adapter", cache_dir=tmp_path / "mine")(IDS).logits, model(IDS).logits)
    close(hf_swa.load(tmp_path / "adapter")(IDS).logits, model(IDS).logits)


def test_a_revision_in_the_peft_config_is_kept_and_checked(commits, tmp_path):
    adapt("them/base", {"revision": commits[2]}, revision=commits[1]).save_pretrained(tmp_path / "adapter")
    assert revision(tmp_path / "adapter") == commits[2]
    with pytest.raises(hf_swa.InputError, match="them/base has changed in its weights"):
        hf_swa.load(tmp_path / "adapter")


@pytest.mark.parametrize("how", ["other model", "before the save", "last row", "rope_theta", "gone"])
def test_a_local_base_that_has_changed_is_refused(how, tmp_path):
    tiny().save_pretrained(base := tmp_path / "base")
    model = adapt(base)
    if how == "before the save":
        change(base, "model.norm.weight", [3])
        change(base, "model.embed_tokens.weight", [3])
    model.save_pretrained(tmp_path / "adapter")
    if how == "other model":
        tiny(seed=1).save_pretrained(base)
    elif how == "last row":
        change(base, "model.embed_tokens.weight", [-1])
    elif how == "rope_theta":
        tiny(rope_theta=5e5).save_pretrained(base)
    elif how == "gone":
        shutil.rmtree(base)
    with pytest.raises(hf_swa.InputError, match="is not at" if how == "gone" else "has changed"):
        hf_swa.load(tmp_path / "adapter")


def test_the_same_base_is_accepted_moved_resharded_or_patched_and_another_on_request(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    model, path = adapt(tmp_path / "base"), tmp_path / "adapter/adapter_config.json"
    model.save_pretrained(path.parent)
    hf_swa.patch(tiny(), window=9).save_pretrained(tmp_path / "moved", max_shard_size="50KB")
    data = json.loads(path.read_text()) | {"base_model_name_or_path": str(tmp_path / "moved")}
    path.write_text(json.dumps(data))
    close(hf_swa.load(path.parent)(IDS).logits, model(IDS).logits)
    tiny(seed=1).save_pretrained(tmp_path / "moved")
    path.write_text(json.dumps(data | {"hf_swa": data["hf_swa"] | {"base": None}}))
    assert hf_swa.get_pattern(hf_swa.load(path.parent)).window == 5


@pytest.mark.parametrize("how", ["4 bits", "float16", "pissa", "pickled", "trained and saved over"])
def test_ways_of_loading_and_training_are_not_taken_for_a_change(how, tmp_path):
    stock = tiny(intermediate_size=64).cpu()
    stock.save_pretrained(base := tmp_path / "base")
    if how == "pickled":
        (base / "model.safetensors").unlink()
        torch.save(stock.state_dict(), base / "pytorch_model.bin")
    options = {
        "4 bits": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
        "float16": {"dtype": "float16"},
    }
    model = AutoModelForCausalLM.from_pretrained(base, **options.get(how, {}))
    if how == "trained and saved over":
        hf_swa.patch(model, window=5).model.norm.weight.add_(1)
        model.save_pretrained(base)
    model = get_peft_model(model, LoraConfig(init_lora_weights="pissa" if how == "pissa" else True))
    hf_swa.patch(model, window=5).save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["hf_swa"]["base"]["samples"]
    assert hf_swa.get_pattern(hf_swa.load(tmp_path / "adapter")).window == 5


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    hf_swa.patch(tiny(), window=5).save_pretrained(tmp_path)
    weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(hf_swa.InputError, match="lacks 1 of the model's weights"):
        hf_swa.load(tmp_path)


def test_an_adapter_of_format_2_opens_as_it_was_saved(monkeypatch):
    """The files in tests/format_2/adapter are never regenerated."""
    monkeypatch.chdir(Path(__file__).parents[1])
    expected = json.loads(Path("format_2/adapter/logits.json").read_text())
    close(hf_swa.load("format_2/adapter")(torch.arange(16)[None]).logits[0, -1], torch.tensor(expected))
