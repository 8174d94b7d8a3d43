"""The commands, end to end, on tiny models."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_swa
from hf_swa.adapt import calibration, objectives
from hf_swa.commands import cli
from hf_swa.evaluation import scoring
from hf_swa.planning import machine
from hf_swa.planning.effort import EFFORTS, Effort

from ..tiny import close, tokens

QUICK = {
    "effort": "low",
    "window": 16,
    "calibration_steps": 3,
    "steps": 6,
    "save_steps": 2,
    "samples": 2,
    "lengths": [96, 192],
}


@pytest.fixture
def without_pictures(monkeypatch):
    """They take a second for each report."""
    monkeypatch.setattr("hf_swa.commands.report.report_files", lambda results: {"report.html": b"report"})


def flags(**options):
    return [
        f"--{name.replace('_', '-')}" + ("" if v is True else f"={','.join(map(str, v)) if isinstance(v, list) else v}")
        for name, v in options.items()
    ]


def run(command, model, **options):
    return cli.main([command, str(model), *flags(**options)])


def untimed(results):
    """Without what differs from run to run."""
    if isinstance(results, dict):
        return {key: untimed(value) for key, value in results.items() if key not in ("cost", "name")}
    return results


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_convert_with_no_data(family, saved_model, tmp_path, capsys):
    out, source = tmp_path / "out", saved_model(family)
    capsys.readouterr()
    assert run("convert", source, out=out, **QUICK) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("Before", "After", "Needle grid", "Perplexity", "3 of 12 KV heads"))
    assert all(word in printed.err for word in ("Sampling", "Calibrating", "Training", "Needle grid"))
    assert printed.err.startswith("Expected: ") and "\r" not in printed.err and printed.err.count("\n") < 25
    results, ids = json.loads((out / "results.json").read_text()), tokens(1, 60).cpu()
    model = hf_swa.load(out)
    assert results["format_version"] == 3
    assert hf_swa.get_pattern(model).to_dict() == results["pattern"]
    assert hf_swa.Pattern.read(out / "pattern.json") == hf_swa.get_pattern(model)
    assert len(results["after"]["needle"]) == 2 * 5 * 2
    assert results["after"]["kv_bytes"] < results["before"]["kv_bytes"] / 2
    assert AutoTokenizer.from_pretrained(out).chat_template
    close(hf_swa.load(out / "adapter")(ids).logits, model(ids).logits, 1e-4)
    untrained = hf_swa.patch(AutoModelForCausalLM.from_pretrained(saved_model(family)), hf_swa.get_pattern(model))
    assert (untrained(ids).logits - model(ids).logits).abs().max() > 1e-3
    assert (out / "report.html").read_text().count("data:image/png") == 4
    for name in ("README.md", "report.html", "results.json", "config.json"):
        assert str(tmp_path.parent) not in (out / name).read_text()


@pytest.mark.usefixtures("without_pictures")
def test_the_work_follows_the_effort_and_not_the_machines_speed(saved_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(EFFORTS, "high", Effort(documents=4, calibration_steps=2, steps=3, samples=1))
    (tmp_path / "recipe.yaml").write_text(f"model: {saved_model()}\nwindow: 16\nlengths: [96]\neffort: High")
    found, _ = [], capsys.readouterr()
    for speed, announced in ((1e12, "under a minute"), (1e4, r"about [\d.]+ h")):
        monkeypatch.setattr(machine, "speed", lambda *_, speed=speed: machine.Speed(speed, speed))
        found.append(untimed(hf_swa.convert(tmp_path / "recipe.yaml", out=tmp_path / str(speed))))
        assert re.match(f"Expected: {announced}", capsys.readouterr().err)
    assert found[0] == found[1]
    assert {"effort": "high", "calibration_steps": 2, "training_steps": 3, "samples": 1}.items() <= found[0][
        "settings"
    ].items()


def test_running_out_of_memory_gets_a_message(saved_model, text_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(objectives, "self_distillation", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert run("train", saved_model(), out=tmp_path, window=16, data=text_file) == 1
    assert "out of memory" in capsys.readouterr().err


@pytest.mark.usefixtures("without_pictures")
def test_the_stages_alone_equal_convert_and_before_is_a_fresh_load(saved_model, text_file, tmp_path):
    model, shared = saved_model(), {"data": text_file}
    whole = hf_swa.convert(model, out=tmp_path / "whole", **shared, **QUICK)
    assert run("calibrate", model, out=tmp_path / "a", window=16, calibration_steps=3, **shared) == 0
    assert (tmp_path / "a/scores.json").exists()
    assert run("patch", model, out=tmp_path / "b", window=16, full=0.25, scores=tmp_path / "whole/scores.json") == 0
    assert run("patch", model, out=tmp_path / "c", pattern=tmp_path / "a/pattern.json") == 0
    assert hf_swa.get_pattern(hf_swa.load(tmp_path / "b")).to_dict() == whole["pattern"]
    assert hf_swa.get_pattern(hf_swa.load(tmp_path / "c")) == hf_swa.Pattern.read(tmp_path / "a/pattern.json")
    grid = {"samples": 2, "needle_tasks": "multikey", "lengths": [96, 192], **shared}
    again = hf_swa.evaluate(tmp_path / "whole", out=tmp_path / "d", **grid)
    plain = hf_swa.evaluate(model, out=tmp_path / "e", window=16, **grid)
    whole, again, plain = map(untimed, (whole, again, plain))
    assert whole["before"] == again["before"] == plain["before"]
    assert whole["after"] == again["after"] != plain["after"]


@pytest.mark.usefixtures("without_pictures")
def test_an_interrupted_convert_resumes_to_the_same_result(saved_model, text_file, tmp_path, monkeypatch):
    options = {"data": text_file, **QUICK}
    expected = hf_swa.convert(saved_model(), out=tmp_path / "straight", **options)
    calls = []

    def count(module, name, interrupt_at):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            calls.append(name)
            if calls.count(name) == interrupt_at:
                raise KeyboardInterrupt
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(calibration, "score_heads", None)
    count(objectives, "self_distillation", 6)
    count(scoring, "_answer_readers", 4)
    out = tmp_path / "out"
    assert run("convert", saved_model(), out=out, **options) == 130
    (out / ".hf-swa/training/checkpoint-6").mkdir()  # as a kill in the midst of a save leaves it
    assert [run("convert", saved_model(), out=out, **options) for _ in range(3)] == [130, 0, 0]
    assert [calls.count(name) for name in ("score_heads", "self_distillation", "_answer_readers")] == [1, 6 + 2, 12 + 2]
    assert untimed(json.loads((out / "results.json").read_text())) == untimed(expected)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "straight/model.safetensors").read_bytes()


def test_weights_keep_their_dtype_and_a_models_name_stays_text(saved_model, text_file, tmp_path):
    folder = shutil.copytree(saved_model(), tmp_path / "<script>[a](b)")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    hf_swa.convert(folder, out=tmp_path / "out", data=text_file, full=0, dtype="float32", **QUICK)
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert "&lt;script&gt;" in (page := (tmp_path / "out/report.html").read_text()) and "<script>" not in page
    assert "script" not in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be"),
        ({"sinks": -1}, "sinks must be"),
        ({"full": 1.5}, "share from 0 to 1"),
        ({"full_layers": [7]}, "layer 7 is out of range"),
        ({"window": 508}, "at most 512 tokens"),
        ({"lengths": [600]}, "context (512)"),
        ({"lengths": [21, 96]}, "too short"),
        ({"train_length": 20}, "train_length must be above"),
        ({"data": "missing.txt"}, "no file missing.txt"),
        ({"pattern": "missing.json"}, "give one or the other"),
        ({"objective": "lm"}, "needs data"),
        ({"lora_targets": ["w_proj"]}, "no module w_proj"),
        ({"lora_rank": 10**9}, "lora_rank must be at most 256"),
        ({"steps": 10**30}, "steps must be at most"),
        ({"batch_size": 10**9}, "batch_size must be at most"),
        ({"learning_rate": 1e300}, "at most 1e30"),
        ({"max_memory": "20"}, "a size such as"),
        ({"max_memory": "1MiB"}, "No flags would make it fit"),
        ({"device": "nowhere"}, "device"),
        ({"steps": "many"}, "steps must be a whole number, got 'many'"),
        ({"full_layers": "1,x"}, "full_layers must be a whole number"),
        ({"full": "nan"}, "share from 0 to 1"),
        ({"model": "nobody/no-such-model"}, "cannot load the model nobody/no-such-model"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, saved_model, tmp_path, capsys):
    assert run("convert", **{"model": saved_model(), "window": 16, "out": tmp_path / "out", **options}) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("missing", "message"), [("tokenizer*", "tokenizer"), ("*.safetensors", "weights")])
def test_an_incomplete_model_is_refused(missing, message, saved_model, tmp_path):
    folder = shutil.copytree(saved_model("gpt2"), tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(ValueError, match=message):
        hf_swa.convert(folder, out=tmp_path / "out", window=16)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_refused_and_kept(saved_model, text_file, tmp_path):
    data = shutil.copy(text_file, tmp_path / "data.txt")
    options = {"window": 16, "data": data, "steps": 1}
    hf_swa.train(saved_model(), out=tmp_path / "ours", **options)
    before = contents(tmp_path)
    for model, out, changes, message in [
        (saved_model(), tmp_path, {}, "already holds other files"),
        (saved_model(), data, {}, "not a writable folder"),
        (saved_model(), tmp_path / "ours", {"window": 17}, "different window"),
        (saved_model("qwen2"), tmp_path / "ours", {}, "different model"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf_swa.train(model, out=out, **options | changes)
    assert contents(tmp_path) == before
    data.write_text(data.read_text() + " more")
    with pytest.raises(ValueError, match="different data"):
        hf_swa.train(saved_model(), out=tmp_path / "ours", **options)


@pytest.mark.usefixtures("without_pictures")
def test_a_short_context_and_a_loose_generation_config(saved_model, tmp_path):
    folder = shutil.copytree(saved_model("gpt2", max_position_embeddings=64), tmp_path / "model")
    loose = {"max_new_tokens": 200, "do_sample": False, "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(loose))
    results = hf_swa.convert(folder, out=tmp_path / "out", **QUICK | {"lengths": None})
    assert (results["settings"]["lengths"], results["summary"]["retained"]) == ([64], None)
    assert loose.items() <= json.loads((tmp_path / "out/generation_config.json").read_text()).items()


@pytest.mark.usefixtures("without_pictures")
def test_repeating_a_finished_command_keeps_edits_and_notices_lost_files(saved_model, text_file, tmp_path):
    shutil.copy(text_file, tmp_path)
    options = {"out": tmp_path / "out", "data": tmp_path, **QUICK}  # the output lies inside the data folder
    hf_swa.convert(saved_model(), **options)
    (tmp_path / "out/README.md").write_text("mine")
    hf_swa.convert(saved_model(), **options)
    assert (tmp_path / "out/README.md").read_text() == "mine"
    (tmp_path / "out/model.safetensors").unlink()
    with pytest.raises(ValueError, match="lost model.safetensors"):
        hf_swa.convert(saved_model(), **options)


@pytest.mark.parametrize("damage", ["truncated", "no head"])
def test_damaged_weights_are_refused(damage, saved_model, tmp_path):
    path = shutil.copytree(saved_model(), tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if "lm_head" not in name}
    path.write_bytes(path.read_bytes()[:999] if damage == "truncated" else save(weights))
    assert run("patch", path.parent, out=tmp_path / "out", window=16) == 2
    assert not (tmp_path / "out").exists()


def test_adapters_on_experts_are_merged(saved_model, text_file, tmp_path):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    hf_swa.train(saved_model("qwen2_moe"), out=tmp_path, window=16, steps=3, data=text_file, lora_targets=targets)
    ids = tokens(1, 40).cpu()
    close(hf_swa.load(tmp_path)(ids).logits, hf_swa.load(tmp_path / "adapter")(ids).logits, 1e-4)
