import re
import runpy
import sys
from pathlib import Path


def test_quick_start(saved_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quick_start.py", str(saved_model())])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/quick_start.py"))
    assert int(re.search(r"takes (\d+)%", capsys.readouterr().out)[1]) < 15
