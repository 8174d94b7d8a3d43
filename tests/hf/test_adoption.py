"""A patched model among the things that users combine it with."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_swa

from ..reference import Reference
from ..tiny import HYBRID, close, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def test_a_checkpoint_loads_with_offload_under_device_map_auto(tmp_path):
    (model, reference), ids = pair(**HYBRID), tokens(1, 20)
    model.save_pretrained(tmp_path / "model")
    options = {"device_map": "auto", "max_memory": {"cpu": "220KB"}, "offload_folder": tmp_path / "offload"}
    loaded = hf_swa.load(tmp_path / "model", **options)
    assert set(loaded.hf_device_map.values()) == {"cpu", "disk"}
    assert torch.equal(loaded.generate(ids.cpu(), max_new_tokens=9)[0], reference.greedy(ids[0], 9).cpu())
    loaded.save_pretrained(tmp_path / "again")
    close(hf_swa.load(tmp_path / "again")(ids.cpu()).logits, model(ids).logits.cpu())


def test_a_checkpoint_loads_in_4_bits(tmp_path):
    model, ids = tiny(initializer_range=0.2, intermediate_size=64), tokens(1, 20)
    model.save_pretrained(tmp_path / "stock")
    hf_swa.patch(model, window=4, sinks=2).save_pretrained(tmp_path / "patched")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": ids.device}
    loaded, stock = (AutoModelForCausalLM.from_pretrained(tmp_path / name, **options) for name in ("patched", "stock"))
    assert loaded.is_loaded_in_4bit
    out = loaded.generate(ids, max_new_tokens=5, **LOGITS)
    close(torch.cat(out.logits), Reference(stock, 4, 2).logits(out.sequences[0])[19:-1], 0.1)


def test_a_checkpoint_stored_in_4_bits_is_patched_and_saved(tmp_path):
    ids = tokens(1, 20)
    tiny(initializer_range=0.2, intermediate_size=64).save_pretrained(tmp_path / "stock")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": ids.device}
    AutoModelForCausalLM.from_pretrained(tmp_path / "stock", **options).save_pretrained(tmp_path / "small")
    model = hf_swa.patch(AutoModelForCausalLM.from_pretrained(tmp_path / "small", device_map=ids.device), window=4)
    model.save_pretrained(tmp_path / "patched")
    close(hf_swa.load(tmp_path / "patched", device_map=ids.device)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("how", ["autocast", "to"])
def test_half_precision_after_patching(how):
    (model, reference), ids = pair(config={"initializer_range": 0.1}, **HYBRID), tokens(1, 30)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=how == "autocast"):
        model = model.to(torch.bfloat16) if how == "to" else model
        out = model.generate(ids, global_attention_mask=ids == ids[0, 9], max_new_tokens=6, **LOGITS)
    pins = (ids[0] == ids[0, 9]).nonzero()[:, 0].tolist()
    close(torch.cat(out.logits).float(), reference.logits(out.sequences[0], pins=pins)[29:-1], 0.08)
