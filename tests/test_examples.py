"""Every example, on a tiny model."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest

import hf_swa
from hf_swa.planning.effort import EFFORTS, Effort

from .commands.test_eval_command import write_task


@pytest.fixture
def example(saved_model, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(EFFORTS, "medium", Effort(4, 2, 2, 2))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(saved_model()), *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"))
        return capsys.readouterr().out

    return run


def test_quick_start(example):
    assert int(re.search(r"takes (\d+)%", example("quick_start"))[1]) < 15


def test_endless_chat(example, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("How is the sea today?\n" * 6))
    lengths, sizes = zip(
        *re.findall(r"(\d+) tokens so far; the cache takes ([\d,]+)", example("endless_chat")), strict=True
    )
    assert int(lengths[-1]) > 512 and len(set(sizes[-3:])) == 1


def test_hybrid_calibration(example):
    assert re.findall(r"(\d+) full heads", example("hybrid_calibration")) == ["3", "6"]
    assert hf_swa.get_pattern(hf_swa.load("hybrid")).num_full_heads == 3


def test_finetune_and_publish(example, text_file, hub):
    assert f"{hub.url}/me/tuned" in example("finetune_and_publish", text_file, "me/tuned")
    assert hub.repos["me/tuned"].private and hf_swa.get_pattern(hf_swa.load("me/tuned")).window == 128


def test_lm_eval(example, tmp_path):
    write_task(tmp_path, "long", "is the sun over a wide river today " * 6)
    assert "3 of 3 samples reach past the window" in example("lm_eval_before_after", "long", tmp_path)
