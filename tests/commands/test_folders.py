"""Output folders: one run at a time, what is reused, what goes stale, and what a checkpoint has seen."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest

import hf_swa
from hf_swa.adapt import objectives
from hf_swa.commands.job import Job
from hf_swa.commands.patch import save_checkpoint
from hf_swa.evaluation import scoring
from hf_swa.hub.source import ModelSource

from ..tiny import tiny_tokenizer
from .test_commands import QUICK, contents, run, untimed, without_pictures  # noqa: F401
from .test_eval_command import ONE, write_task

pytestmark = pytest.mark.usefixtures("without_pictures")


def test_a_second_run_in_a_folder_is_refused(saved_model, tmp_path, capsys):
    first, late = (Job("patch", tmp_path / "out", saved_model(), {"window": window}) for window in (16, 17))
    with first.running():
        assert [run("patch", saved_model(), out=tmp_path / "out", window=window) for window in (16, 17)] == [2, 2]
        assert capsys.readouterr().err.count("another run is writing") == 2
        save_checkpoint(first, first.start)
    with pytest.raises(ValueError, match="another run has just written"), late.running():
        save_checkpoint(late, late.start)
    assert hf_swa.Pattern.read(tmp_path / "out/pattern.json") == hf_swa.get_pattern(hf_swa.load(tmp_path / "out"))
    assert run("patch", saved_model(), out=tmp_path / "out", window=16) == 0


def test_other_evaluation_flags_reuse_the_model_and_keep_the_last_results(
    saved_model, text_file, tmp_path, monkeypatch
):
    out, options, other = tmp_path / "out", {"data": text_file, **QUICK}, {"lengths": [128], "samples": 1}
    expected = hf_swa.convert(saved_model(), out=tmp_path / "fresh", **options | other)
    first = hf_swa.convert(saved_model(), out=out, **options)
    (out / "README.md").write_text("mine")
    monkeypatch.delattr(objectives, "self_distillation")
    before = contents(out)
    assert run("convert", saved_model(), out=out, **options | {"lengths": [600]}) == 2
    assert hf_swa.convert(saved_model(), out=out, gradient_checkpointing=True, **options | {"save_steps": 3}) == first
    assert contents(out) == before
    assert untimed(hf_swa.convert(saved_model(), out=out, **options | other)) == untimed(expected)
    assert (out / "earlier/1/README.md").read_text() == "mine" != (out / "README.md").read_text()
    assert json.loads((out / "earlier/1/results.json").read_text()) == first
    monkeypatch.delattr(scoring, "_answer_readers")
    assert hf_swa.convert(saved_model(), out=out, threshold=0.5, **options | other)["settings"]["threshold"] == 0.5


def test_results_follow_the_files_behind_base(saved_model, text_file, tmp_path):
    base, options = shutil.copytree(saved_model(), tmp_path / "base"), {"data": text_file, "window": 16, **ONE}
    first = hf_swa.evaluate(saved_model(), out=tmp_path / "out", base=base, **options)
    shutil.copytree(saved_model(seed=1), base, dirs_exist_ok=True)
    second = hf_swa.evaluate(saved_model(), out=tmp_path / "out", base=base, **options)
    assert second["before"]["perplexity"] != first["before"]["perplexity"]
    assert second["after"]["perplexity"] == first["after"]["perplexity"]


def test_results_follow_the_files_behind_include_path(saved_model, text_file, tmp_path):
    def measured(question, **keys):
        write_task(tmp_path, "mine", question, **keys)
        options = {"tasks": "mine", "include_path": tmp_path, "data": text_file, **ONE}
        return str(hf_swa.evaluate(saved_model(), out=tmp_path / "out", **options)["before"]["tasks"])

    found = [measured("the sun"), measured("the sun"), measured("a river"), measured("a river", doc_to_text="{{q}}?")]
    assert found[0] == found[1] and len(set(found)) == 3
    assert sorted(path.name for path in (tmp_path / "out/earlier").iterdir()) == ["1", "2"]


@pytest.mark.parametrize("has_digest", [True, False])
def test_eval_knows_a_local_base_by_its_content(has_digest, saved_model, text_file, tmp_path):
    base, out = shutil.copytree(saved_model(), tmp_path / "base"), tmp_path / "out"
    options = {"out": tmp_path / "eval", "data": text_file, **ONE}
    assert run("patch", base, out=out, window=16) == 0
    if not has_digest:
        (out / ".hf-swa/source.json").unlink()
    first = hf_swa.evaluate(out, **options)
    if not has_digest:
        shutil.copy(tmp_path / "eval/results.json", out)
    changes = [saved_model(seed=1) / "model.safetensors", *[saved_model(rms_norm_eps=0.1) / "config.json"] * has_digest]
    for path in changes:
        shutil.copy(path, base)
        with pytest.raises(hf_swa.InputError, match="has changed since .* --base"):
            hf_swa.evaluate(out, **options)
        shutil.copy(saved_model() / path.name, base)
    shutil.rmtree(tmp_path / "eval")
    assert hf_swa.evaluate(out, **options)["before"]["perplexity"] == first["before"]["perplexity"]


def test_a_checkpoint_is_never_evaluated_on_text_that_it_has_seen(saved_model, text_file, tmp_path):
    text = text_file.read_text()
    (tmp_path / "trained.txt").write_text(text[len(text) // 2 :])
    hf_swa.train(saved_model(), out=tmp_path / "a", window=16, sinks=0, steps=1, data=text_file)
    hf_swa.export(tmp_path / "a", out=tmp_path / "stock")
    loaded = hf_swa.load(shutil.copytree(tmp_path / "a", tmp_path / "copy"))
    (tmp_path / "copy/seen.json").unlink()
    loaded.save_pretrained(tmp_path / "saved")
    tiny_tokenizer().save_pretrained(tmp_path / "saved")
    assert run("patch", tmp_path / "a", out=tmp_path / "b", window=20) == 0  # the record goes with the weights
    options = {"data": tmp_path / "trained.txt", **ONE}
    assert hf_swa.evaluate(tmp_path / "b", out=tmp_path / "held-out", data=text_file, **ONE)["after"]["perplexity"]
    made = [(tmp_path / name, {}) for name in ("b", "stock", "saved")]
    for model, more in (*made, (saved_model(), {"variants": [tmp_path / "a"]})):
        with pytest.raises(ValueError, match="not used in training"):
            hf_swa.evaluate(model, out=tmp_path / "seen", **options | more)


@pytest.mark.parametrize("limit", [5_000, 100_000, 250_000])  # stops a stage's file, the optimizer's, the weights
def test_a_full_disk_gets_a_message_and_the_run_resumes(limit, saved_model, tmp_path, capsys):
    options = {"out": tmp_path, "window": 16, "steps": 1, "effort": "low"}
    model, usual = saved_model(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        status = run("train", model, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1 and f"cannot save to {tmp_path}" in capsys.readouterr().err
    assert run("train", model, **options) == 0


def test_too_little_disk_is_refused_before_any_work(saved_model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ValueError, match="its disk has 97.7 KiB free"):
        hf_swa.train(saved_model(), out=tmp_path / "out", window=16)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["own-samples", "data"])
def test_a_folder_of_format_1_resumes_with_the_work_that_it_chose(name, saved_model, text_file, tmp_path):
    model = ModelSource(saved_model(max_position_embeddings=128))
    work = shutil.copytree(Path(__file__).parents[1] / "format_1/folders" / name, tmp_path / ".hf-swa")
    record = json.loads((work / "job.json").read_text())
    record["job"] |= {"model": model.path, "model_version": model.fingerprint()}
    (work / "job.json").write_text(json.dumps(record))
    options = {"out": tmp_path, "window": 16, "samples": 1, "data": text_file if name == "data" else None}
    with pytest.raises(ValueError, match="different steps"):
        hf_swa.convert(model.path, steps=1, **options)
    results = hf_swa.convert(model.path, **options)
    assert (results["settings"]["calibration_steps"], results["settings"]["training_steps"]) == (20, 20)
    assert json.loads((tmp_path / "scores.json").read_text()) == json.loads((work / "scores.json").read_text())
    assert hf_swa.convert(model.path, **options) == results and not (tmp_path / "earlier").exists()
    if name == "data":
        (tmp_path / "other.txt").write_text(text_file.read_text() + " more")
        with pytest.raises(ValueError, match="different data"):
            hf_swa.convert(model.path, **options | {"data": tmp_path / "other.txt"})


def test_a_folder_of_format_2_resumes_from_its_stored_scores(saved_model, tmp_path):
    """The files in tests/format_2/folder are never regenerated."""
    model = ModelSource(saved_model(max_position_embeddings=128))
    work = shutil.copytree(Path(__file__).parents[1] / "format_2/folder", tmp_path / ".hf-swa")
    record = json.loads((work / "job.json").read_text())
    record["job"] |= {"model": model.path, "model_version": model.fingerprint()}
    (work / "job.json").write_text(json.dumps(record))
    assert run("calibrate", model.path, out=tmp_path, window=16, effort="low", calibration_steps=2) == 0
    assert hf_swa.Pattern.read(tmp_path / "pattern.json") == hf_swa.Pattern(16, 4, {0: [0, 1, 2]})
    assert not (work / "samples.json").exists()
