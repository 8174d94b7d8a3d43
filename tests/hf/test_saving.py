"""Saves that are cut short, and checkpoints in a process that has not imported hf_swa."""

import contextlib
import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_swa
from hf_swa.hf.saving import staged

from ..commands.test_eval_command import write_task
from ..tiny import close, tiny, tiny_tokenizer, tokens
from .test_checkpoint import python

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(1, 20).cpu()


def models():
    return [hf_swa.patch(tiny(seed=seed).cpu(), window=4 + seed) for seed in range(2)]


@pytest.mark.parametrize("sizes", [("1GB", "1GB"), ("1GB", "100KB"), ("100KB", "1GB"), ("100KB", "100KB")])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(sizes, tmp_path, monkeypatch):
    (old, new), folder, moments = models(), tmp_path / "folder", []
    old.save_pretrained(folder, max_shard_size=sizes[0])
    (folder / "model-notes.txt").write_text("mine")

    def watch(function):
        def watched(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return function(*args, **kwargs)

        return watched

    with monkeypatch.context() as patched:
        for name in ("replace", "unlink"):
            patched.setattr(os, name, watch(getattr(os, name)))
        new.save_pretrained(folder, max_shard_size=sizes[1])
    expected = {hf_swa.get_pattern(model): model(IDS).logits for model in (old, new)}
    windows = []
    for moment in [*moments, folder]:
        visible = shutil.copytree(moment, f"{moment}-copy", ignore=shutil.ignore_patterns(".*"))  # cp folder/*
        assert hf_swa.get_pattern(hf_swa.load(visible)) == hf_swa.get_pattern(hf_swa.load(moment))
        loaded = hf_swa.load(moment)
        assert torch.equal(loaded(IDS).logits, expected[hf_swa.get_pattern(loaded)])
        assert (moment / "model-notes.txt").read_text() == "mine"
        windows.append(hf_swa.get_pattern(loaded).window)
    assert windows == sorted(windows) and set(windows) == {4, 5}
    halfway = moments[windows.index(5)]
    hf_swa.load(halfway).save_pretrained(halfway, max_shard_size=sizes[1])
    new.save_pretrained(tmp_path / "fresh", max_shard_size=sizes[1])
    assert set(os.listdir(folder)) == set(os.listdir(halfway)) == {"model-notes.txt", *os.listdir(tmp_path / "fresh")}


@contextlib.contextmanager
def little_room():
    """No file can grow past 20 kB, so the real writers fail as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("when", ["writing", "bridging"])
def test_a_full_disk_leaves_the_folder_as_it_was(when, tmp_path, monkeypatch):
    old, new = models()
    old.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill(_, name):
        Path(name).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "link", fill)
    monkeypatch.setattr(shutil, "copyfile", fill)
    room = little_room() if when == "writing" else contextlib.nullcontext()
    with pytest.raises(OSError, match=f"cannot save to {tmp_path}: .*Make room"), room:
        new.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_of_chat_templates_is_saved_over_an_earlier_one(tmp_path):
    tokenizer = tiny_tokenizer()
    for text in ("old", "new"):
        tokenizer.chat_template = {"default": "", "tools": text}
        with staged(tmp_path) as staging:
            tokenizer.save_pretrained(staging)
    assert (tmp_path / "additional_chat_templates/tools.jinja").read_text() == "new"


def test_pickled_weights_are_not_loaded(tmp_path):
    model = models()[0]
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        hf_swa.load(tmp_path)


def test_dtype_device_map_and_tied_weights(tmp_path):
    model = hf_swa.patch(tiny(tie_word_embeddings=True).cpu(), window=4)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    loaded = hf_swa.load(tmp_path, dtype=torch.float64, device_map="auto")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.dtype == torch.float64
    close(loaded(IDS.to(loaded.device)).logits.float().cpu(), model(IDS).logits)


WITHOUT_IMPORT = """
import json, sys, transformers
generator = transformers.pipeline("text-generation", sys.argv[1], trust_remote_code=True, device="cpu")
generator.model.save_pretrained(sys.argv[2])
print(json.dumps(generator("the sun is over a wide river", max_new_tokens=9, do_sample=False, return_tensors=True)))
"""


def test_trust_remote_code_needs_no_import(saved_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(saved_model(), tmp_path / "model")
    model = hf_swa.patch(AutoModelForCausalLM.from_pretrained(folder), window=3, sinks=1)
    model.save_pretrained(folder)
    assert len((folder / "configuration_hf_swa.py").read_text().splitlines()) < 10
    ids = torch.tensor([json.loads(python(WITHOUT_IMPORT, folder, tmp_path / "again"))[0]["generated_token_ids"]])
    assert torch.equal(model.generate(ids[:, :-9], max_new_tokens=9), ids)
    assert (tmp_path / "again/config.json").read_text() == (folder / "config.json").read_text()

    write_task(tmp_path, "long", "is the sun over a wide river today")
    options = ["--model_args", f"pretrained={folder},trust_remote_code=True,dtype=float32", "--tasks", "long"]
    paths = ["--include_path", tmp_path, "--output_path", tmp_path / "scores", "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "lm_eval", "--model", "hf", *options, *paths], check=True)
    stock = json.loads(next((tmp_path / "scores").rglob("results*.json")).read_text())["results"]["long"]
    (tmp_path / "text.txt").write_text("the sun " * 200)
    grid = {"samples": 1, "lengths": [96], "needle_tasks": "multikey", "data": tmp_path / "text.txt"}
    ours = hf_swa.evaluate(folder, out=tmp_path / "eval", tasks="long", include_path=tmp_path, **grid)
    before, after = (ours[side]["tasks"]["long"]["metrics"]["perplexity"]["value"] for side in ("before", "after"))
    assert before != pytest.approx(after, rel=1e-3) and stock["perplexity,none"] == pytest.approx(after, rel=1e-4)


def test_importing_first_registers_and_help_loads_no_torch(tmp_path):
    models()[0].save_pretrained(tmp_path)
    code = (
        "import sys, hf_swa.commands.cli; hf_swa.commands.cli.build_parser().format_help();"
        "print('torch' in sys.modules);"
        "from transformers import AutoModelForCausalLM as Auto;"
        "print(Auto.from_pretrained(sys.argv[1]).config.hf_swa['window'])"
    )
    assert python(code, tmp_path).split() == ["False", "4"]
