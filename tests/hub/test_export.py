"""Exporting to stock architectures."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import hf_swa
from hf_swa.hub import export

from ..commands.test_commands import run
from ..hf.test_saving import little_room
from ..reference import Reference
from ..tiny import close, tiny, tokens


@pytest.mark.parametrize(
    ("family", "full_layers", "kind"),
    [("llama", [1], "ministral"), ("mistral", [], "ministral")]
    + [(family, [0, 2], family) for family in ("qwen2", "qwen2_moe", "qwen3")]
    + [(family, [], family) for family in ("mixtral", "qwen3_moe", "phi3", "smollm3")],
)
def test_an_export_is_stock_and_exact(family, full_layers, kind, saved_model, tmp_path):
    model, ids = saved_model(family, initializer_range=0.5), tokens(1, 40).cpu()
    layers = {"full_layers": full_layers} if full_layers else {}
    assert run("patch", model, out=tmp_path / "a", window=5, sinks=0, **layers) == 0
    assert run("export", tmp_path / "a", out=tmp_path / "b") == 0
    assert "hf_swa" not in (tmp_path / "b/config.json").read_text() + str(list((tmp_path / "b").iterdir()))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    reference = Reference(AutoModelForCausalLM.from_pretrained(model), 5, 0, full_layers)
    assert (stock.config.model_type, hf_swa.get_pattern(stock)) == (kind, None)
    close(stock(ids).logits[0], reference.logits(ids[0]))
    assert torch.equal(stock.generate(ids, max_new_tokens=5)[0], reference.greedy(ids[0], 5))


@pytest.mark.parametrize(
    ("family", "config", "pattern", "message"),
    [
        ("llama", {}, hf_swa.Pattern(5, 4), "sink tokens.*--window 5 --sinks 0 --unit layer"),
        ("llama", {}, hf_swa.Pattern(5, 0, {0: [1]}), "mixes full and windowed heads.*--unit layer"),
        ("llama", {}, hf_swa.Pattern(5, 0, {0: range(4)}, "int8"), "rounds its cache to int8"),
        ("llama", {"attention_bias": True}, hf_swa.Pattern(5, 0), "biases"),
        ("gpt2", {}, hf_swa.Pattern(5, 0), "no stock architecture computes gpt2"),
        ("gemma3_text", {}, hf_swa.Pattern(9, 0), "no stock architecture computes gemma3_text"),
        ("qwen3_moe", {}, hf_swa.Pattern(5, 0, {0: range(4)}), "cannot mix.*--full 0"),
        ("mistral", {"sliding_window": 9}, hf_swa.Pattern(5, 0, {0: range(4)}), "of 5 and of 9.*--window 5.*--full 0"),
    ],
)
def test_other_patterns_are_refused_with_the_flags_that_work(family, config, pattern, message, saved_model, tmp_path):
    hf_swa.train(saved_model(family, **config), out=tmp_path / "a", pattern=pattern, steps=0)
    with pytest.raises(hf_swa.UnsupportedError, match=message):
        hf_swa.export(tmp_path / "a", out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_an_export_that_differs_is_not_written(saved_model, tmp_path, monkeypatch):
    assert run("patch", saved_model(), out=tmp_path / "a", window=5, sinks=0) == 0
    with pytest.raises(ValueError, match="already holds other files"):
        hf_swa.export(tmp_path / "a", out=tmp_path / "a")
    right = export.stock_config
    monkeypatch.setattr(export, "stock_config", lambda source, _: right(source, hf_swa.Pattern(6, 0)))
    with pytest.raises(ValueError, match="logits differ"):
        hf_swa.export(tmp_path / "a", out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral"])
def test_a_checkpoint_without_a_tokenizer_is_exported_with_its_licence_and_no_bars(family, tmp_path, capfd):
    model, ids = hf_swa.patch(tiny(family).cpu(), window=5, sinks=0), tokens(1, 30).cpu()
    logging.enable_progress_bar()
    model.save_pretrained(tmp_path / "a")
    (tmp_path / "a/LICENSE").write_text("terms")
    hf_swa.export(tmp_path / "a", out=tmp_path / "b")
    assert "\r" not in capfd.readouterr().err
    assert {path.name for path in (tmp_path / "b").iterdir()} == {
        *("LICENSE", "config.json", "generation_config.json", "model.safetensors")
    }
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "b")(ids).logits, model(ids).logits)
    with pytest.raises(hf_swa.InputError, match="has no tokenizer files"):
        hf_swa.evaluate(tmp_path / "a", out=tmp_path / "c")


def test_a_full_disk_leaves_no_export(tmp_path):
    hf_swa.patch(tiny(), window=5, sinks=0).save_pretrained(tmp_path / "a")
    with pytest.raises(OSError, match="cannot save to .*Make room"), little_room():
        hf_swa.export(tmp_path / "a", out=tmp_path / "b")
    assert not (tmp_path / "b").exists()
